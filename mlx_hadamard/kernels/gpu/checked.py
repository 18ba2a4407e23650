"""Launches that have passed their self-check. Each function gives None for those that have not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import mlx.core as mx

from .. import reference
from ..operands import MOST_STEP_TOKENS, Matrix, Norm, Projection, Prologue, Rotation, Scheme
from ..selfcheck import Results, noise, noisy_trellis
from ..selfcheck import trusted as trusted
from . import launches, trellis
from .jit import Launch, is_cuda, one_by_one
from .tensor_cores.product import product

Launches = Sequence[Launch]
# Small launches of the same variants, and what the reference makes of them.
Trial = Callable[[], tuple[Launch | Launches | None, Results]]
# Launches of a step's size, and what would run in their place.
Race = Callable[[], tuple[Launch | Launches | None, Callable[[], object]]]

_RACED_BANDS = 32  # enough to fill a Mac's GPU
_CHOICES_PER_EXPERT = 4  # with more, it is quicker to read each expert's weights once for all
_ONE_AT_A_TIME = 4  # rows of x that each read the weights for themselves, without tensor cores


def _listed(given: Launch | Launches | None) -> Launches:
    return [given] if isinstance(given, Launch) else given or []


def in_a_step(x: mx.array, race: Race) -> Race | None:
    """`race`, for a step's rows on Metal. No Apple GPU has timed these kernels, and CUDA has."""
    return race if x.size <= MOST_STEP_TOKENS * x.shape[-1] and not is_cuda() else None


def checked(
    given: Launch | Launches | None, trial: Trial, race: Race | None = None
) -> Launches | None:
    def compare() -> tuple[Results, Results]:
        small, expected = trial()
        return one_by_one(_listed(small))[: len(expected)], expected

    def contest() -> tuple[Callable[[], object], Callable[[], object]]:
        assert race is not None
        ours, plain = race()
        return partial(one_by_one, _listed(ours)), plain

    if not (sequence := _listed(given)):
        return None
    name, pipelines = sequence[-1].file.partition(".")[0], tuple(x.pipeline for x in sequence)
    return sequence if trusted(name, pipelines, compare, contest if race else None) else None


def run(
    given: Launch | Launches | None, trial: Trial, race: Race | None = None
) -> list[mx.array] | None:
    sequence = checked(given, trial, race)
    return one_by_one(sequence) if sequence else None


def sample_of(matrix: Matrix, experts: int = 3) -> Matrix:
    """A small matrix that takes the same variant of each kernel."""
    if matrix.trellis:
        return noisy_trellis(matrix, (experts,) * (matrix.weight.ndim - 2))
    return matrix.rows(slice(67) if matrix.weight.ndim == 2 else (slice(experts), slice(67)))


def in_float32(matrix: Matrix) -> Matrix:
    return replace(matrix, weight=reference.dequantize(matrix, mx.float32), scheme=None, parts={})


def _few_rows(
    x: mx.array,
    matrix: Matrix,
    before: Prologue,
    rotation: Rotation | None,
    residual: mx.array | None,
) -> Launches:
    if is_cuda() and (found := product(x, matrix, before, rotation, residual)):
        return found
    if matrix.trellis:
        return trellis.matvec(x, matrix, before, rotation, residual)
    few = is_cuda() and x.size <= _ONE_AT_A_TIME * x.shape[-1]
    return _listed(launches.matvec(x, matrix, before, rotation, residual) if few else None)


def linear(
    x: mx.array,
    matrix: Matrix,
    before: Prologue,
    rotation: Rotation | None,
    residual: mx.array | None,
) -> Launches | None:
    """For the few rows of a decoding step. The weights stay packed."""

    def inputs(top: Matrix) -> tuple[mx.array, mx.array | None]:
        extra = None if residual is None else noise((*x.shape[:-1], top.shape[0]), residual.dtype)
        return noise(x.shape, x.dtype), extra

    def trial() -> tuple[Launches, Results]:
        small, extra = inputs(top := sample_of(matrix))
        wide = small.astype(mx.float32)
        expected = reference.linear(wide, in_float32(top), before, rotation, extra)
        return _few_rows(small, top, before, rotation, extra), [expected]

    def race() -> tuple[Launches, Callable[[], object]]:
        small, extra = inputs(top := noisy_trellis(matrix, bands=_RACED_BANDS))

        def unpacking_first() -> mx.array:
            dense = replace(top, weight=trellis.unpack(top, x.dtype)()[0], scheme=None, parts={})
            return reference.linear(small, dense, before, rotation, extra)

        return _few_rows(small, top, before, rotation, extra), unpacking_first

    return checked(_few_rows(x, matrix, before, rotation, residual), trial, in_a_step(x, race))


def on_tensor_cores(
    x: mx.array,
    matrix: Matrix,
    before: Prologue = None,
    rotation: Rotation | None = None,
    residual: mx.array | None = None,
) -> Launches | None:
    arguments = x, matrix, before, rotation, residual
    return linear(*arguments) if product(*arguments) else None


def are_few(choices: int, stack: Matrix) -> bool:
    return choices <= _CHOICES_PER_EXPERT * len(stack.weight)


def some_experts(shape: Sequence[int], stack: Matrix) -> mx.array:
    chosen = 2 * mx.arange(1, math.prod(shape) + 1, dtype=mx.uint32) % len(stack.weight)
    return chosen.reshape(shape)


def chosen_in_float32(x: mx.array, indices: mx.array, experts: Projection) -> mx.array:
    """What `chosen_linear` should give."""
    wide = reference.transform(x.astype(mx.float32), experts.before, experts.rotation)
    wide = wide.reshape(*indices.shape[:-1], -1, 1, x.shape[-1])
    stack = in_float32(experts.matrix)
    return reference.expert_linear(wide, indices, stack, None, False).squeeze(-2)


def chosen_linear(x: mx.array, indices: mx.array, experts: Projection) -> Launches | None:
    steps, stack = (experts.before, experts.rotation), experts.matrix

    def trial() -> tuple[Launches | None, Results]:
        small, top = noise(x.shape, x.dtype), sample_of(stack)
        chosen = some_experts(indices.shape, top)
        expected = chosen_in_float32(small, chosen, replace(experts, matrix=top))
        return product(small, top, *steps, None, chosen), [expected]

    if not is_cuda() or not are_few(indices.size, stack):
        return None
    return checked(product(x, stack, *steps, None, indices), trial)


def _few_experts(
    x: mx.array, indices: mx.array, stack: Matrix, rotation: Rotation | None
) -> Launches:
    shape = mx.broadcast_shapes(x.shape[:-2], indices.shape)
    experts = mx.broadcast_to(indices.astype(mx.uint32), shape)[..., None]
    if x.shape[:-2] != (*shape[:-1], 1) or not is_cuda():
        x = mx.broadcast_to(x, (*shape, *x.shape[-2:]))
    if is_cuda() and (found := product(x, stack, None, rotation, None, experts)):
        return found
    rows = mx.broadcast_to(x, (*shape, *x.shape[-2:]))
    return trellis.matvec(rows, stack, None, rotation, None, experts.reshape(-1))


def expert_linear(
    x: mx.array, indices: mx.array, stack: Matrix, rotation: Rotation | None
) -> Launches | None:
    """`x` has one row for each choice of an expert, or one for all the choices of a token."""

    def trial() -> tuple[Launches, Results]:
        small, top = noise(x.shape, x.dtype), sample_of(stack)
        chosen, wide = some_experts(indices.shape, top), small.astype(mx.float32)
        expected = reference.expert_linear(wide, chosen, in_float32(top), rotation, False)
        return _few_experts(small, chosen, top, rotation), [expected]

    return checked(_few_experts(x, indices, stack, rotation), trial)


def transform(
    x: mx.array,
    before: Prologue,
    rotation: Rotation | None,
    transposed: bool,
    scheme: Scheme | None,
) -> Launches | None:
    steps = before, rotation, transposed, scheme

    def trial() -> tuple[Launch | None, Results]:
        small = noise((3, x.shape[-1]), x.dtype)
        expected = reference.transform(small.astype(mx.float32), *steps)
        return launches.transform(small, *steps), [expected]

    def race() -> tuple[Launch | None, Callable[[], object]]:
        alike = noise(x.shape, x.dtype)
        return launches.transform(alike, *steps), partial(reference.transform, alike, *steps)

    return checked(launches.transform(x, *steps), trial, in_a_step(x, race))


def normed_sum(x: mx.array, norm: Norm, residual: mx.array | None) -> Launches | None:
    def trial() -> tuple[Launch | None, Results]:
        small = noise((3, x.shape[-1]), x.dtype)
        extra = None if residual is None else noise(small.shape, x.dtype, 1)
        normed = reference.transform(small.astype(mx.float32), norm)
        expected = reference.saturated_sum(normed, extra, norm.sum_factor)
        return launches.normed_sum(small, norm, extra), [expected]

    return checked(launches.normed_sum(x, norm, residual), trial)
