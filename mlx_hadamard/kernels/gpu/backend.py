"""The CUDA and Metal back end. Both compile the `.h` sources, and only CUDA the `.cu` ones.

Each function returns None for input that its kernel does not fit, and for a variant that failed
its self-check. That leaves the work to the reference.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from .. import reference
from ..operands import SORTED_FROM, CachedTokens, Heads, Matrix, Prologue, Rotation, Scheme
from ..selfcheck import Results, exact_sweep, exact_trellis_sweep, noise, noisy_tokens
from . import checked, delta_net, launches, token_ops, trellis
from .checked import run, sample_of
from .jit import FEWEST_IN_DEVICE_MEMORY, is_cuda, one_by_one
from .tensor_cores import grouped, tables
from .tensor_cores.product import MOST_TOKENS


def transform(
    x: mx.array,
    before: Prologue = None,
    rotation: Rotation | None = None,
    transposed: bool = False,
    scheme: Scheme | None = None,
) -> mx.array | None:
    if before is None and rotation is None and scheme is None:
        return x
    if scheme is not None and scheme.minifloat:
        y = transform(x, before, rotation, transposed)
        return None if y is None else reference.transform(y, scheme=scheme)
    found = checked.transform(x, before, rotation, transposed, scheme)
    return one_by_one(found)[0] if found else None


def unpacked(matrix: Matrix, dtype: mx.Dtype) -> mx.array:
    launch = trellis.unpack if matrix.trellis else launches.unpack

    def trial() -> tuple[Any, Results]:
        top = sample_of(matrix)
        return launch(top, dtype), [reference.dequantize(top, mx.float32)]

    result = run(launch(matrix, dtype), trial)
    return result[0] if result else reference.dequantize(matrix, dtype)


def look_up(matrix: Matrix, rows: mx.array, dtype: mx.Dtype) -> mx.array | None:
    def trial() -> tuple[Any, Results]:
        top = sample_of(matrix)
        few = mx.arange(min(rows.size, 15)) * 7 % top.shape[0]
        return trellis.look_up(top, few, dtype), [reference.look_up(top, few, mx.float32)]

    result = run(trellis.look_up(matrix, rows, dtype), trial)
    return result[0] if result else None


@functools.cache
def has_qqmm() -> bool:
    """Whether `mx.qqmm` multiplies in low precision. Before Blackwell, it only simulates that."""
    return is_cuda() and int(mx.device_info().get("compute_capability_major", 0)) >= 10


def linear(
    x: mx.array,
    matrix: Matrix,
    before: Prologue = None,
    rotation: Rotation | None = None,
    residual: mx.array | None = None,
) -> mx.array | None:
    rows = x.size // max(x.shape[-1], 1)
    if rows <= MOST_TOKENS and (found := checked.linear(x, matrix, before, rotation, residual)):
        return one_by_one(found)[0]
    scheme = matrix.input_scheme
    native = scheme is not None and scheme.minifloat is not None and rows > 1 and has_qqmm()
    prepared = transform(x, before, rotation, scheme=None if native else scheme)
    if prepared is None:
        if not matrix.trellis:  # whose codes still need their kernel
            return None
        prepared = reference.transform(x, before, rotation, scheme=scheme)
    if scheme is not None and native:
        y = mx.qqmm(
            prepared.reshape(rows, -1), matrix.weight, matrix.parts["scales"], mode=scheme.mode
        )
        extras = (extra for extra in (matrix.bias, residual) if extra is not None)
        return sum(extras, y.reshape(*x.shape[:-1], -1))
    # For many rows cuBLAS is faster than MLX's quantized matmul, which takes minutes to compile.
    if matrix.trellis or (is_cuda() and matrix.scheme is not None and rows > 1):
        matrix = Matrix(unpacked(matrix, x.dtype), bias=matrix.bias)
    return reference.linear(prepared, replace(matrix, input_scheme=None), residual=residual)


def expert_linear(
    x: mx.array, indices: mx.array, stack: Matrix, rotation: Rotation | None, ordered: bool
) -> mx.array | None:
    few = x.shape[-2] == 1 and checked.are_few(indices.size, stack)
    if few and (found := checked.expert_linear(x, indices, stack, rotation)):
        return one_by_one(found)[0]
    if (prepared := transform(x, rotation=rotation, scheme=stack.input_scheme)) is None:
        return None
    if stack.trellis:
        stack = Matrix(unpacked(stack, x.dtype), bias=stack.bias)
    elif ordered and is_cuda():  # as in `linear`
        stack = Matrix(reference.dequantize(stack, x.dtype), bias=stack.bias)
    return reference.expert_linear(
        prepared, indices, replace(stack, input_scheme=None), None, ordered
    )


def through_experts(x: mx.array, indices: mx.array, *experts: Any) -> mx.array | None:
    many = is_cuda() and indices.size >= SORTED_FROM
    found = grouped.through_experts(x, indices, *experts) if many else None
    return one_by_one(found)[0] if found else None


def _launched(checked_launches: Callable[..., checked.Launches | None]) -> Callable[..., Any]:
    def operation(*arguments: Any) -> mx.array | Results | None:
        if not (found := checked_launches(*arguments)):
            return None
        results = one_by_one(found)
        return results[0] if len(results) == 1 else tuple(results)

    return operation


route = _launched(token_ops.route)
gated = _launched(token_ops.gated)
draw = _launched(token_ops.draw)
combine = _launched(token_ops.combine)
delta_rule = _launched(delta_net.delta_rule)
chosen_linear = _launched(checked.chosen_linear)
normed_sum = _launched(checked.normed_sum)
embed = tables.embedded
unembed = _launched(tables.unembed)


def split_heads(qkv: mx.array, heads: Heads, offset: int | mx.array = 0) -> Results | None:
    offsets = launches.offsets_of(offset)

    def trial() -> tuple[Any, Results]:
        starts = 5 + 6 * mx.arange(min(offsets.size, FEWEST_IN_DEVICE_MEMORY))
        small = noise((max(len(starts), 2), 3, qkv.shape[-1]), qkv.dtype)
        expected = reference.split_heads(small.astype(mx.float32), heads, starts)
        return launches.split_heads(small, heads, starts), expected

    def race() -> tuple[Any, Callable[[], object]]:
        alike = noise(qkv.shape, qkv.dtype), heads, mx.full(offsets.size, 5, mx.int32)
        return launches.split_heads(*alike), functools.partial(reference.split_heads, *alike)

    result = run(launches.split_heads(qkv, heads, offsets), trial, checked.in_a_step(qkv, race))
    return tuple(result) if result else None


def sweep(*arguments: Any) -> Results | None:
    *arrays, scheme = arguments

    def trial() -> tuple[Any, Results]:
        small = exact_sweep(6, arrays[0].shape[1], arrays[-1].shape[1], 2)
        return launches.sweep(small, scheme), reference.sweep(*small, scheme)

    assert isinstance(scheme, Scheme)
    result = run(launches.sweep(tuple(arrays), scheme), trial)
    return (*result[:2], result[2].astype(mx.int32)) if result else None


def trellis_sweep(*arguments: Any) -> Results | None:
    *arrays, words, window = arguments

    def trial() -> tuple[Any, Results]:
        few = len(arrays[3]) < FEWEST_IN_DEVICE_MEMORY
        small = exact_trellis_sweep(2 if few else FEWEST_IN_DEVICE_MEMORY, 2, 2)
        return trellis.sweep(small, words, window), reference.trellis_sweep(*small, words, window)

    result = run(trellis.sweep(tuple(arrays), words, window), trial)
    return result[:2] if result else None


def packed_attention(
    q: mx.array, keys: CachedTokens, values: CachedTokens, scale: float
) -> mx.array | None:
    def trial() -> tuple[Any, Results]:
        small = noise((1, *q.shape[1:]), q.dtype) / (scale * q.shape[3] ** 0.5)
        k, v = (
            noisy_tokens(
                noise((1, x.precise.shape[1], 19, q.shape[3]), x.precise.dtype, seed),
                *(x.scheme.bits, x.scheme.group_size, seed),
            )
            for seed, x in enumerate((keys, values))
        )
        expected = reference.packed_attention(small.astype(mx.float32), k, v, scale)
        return launches.attend_packed(small, k, v, mx.array([k.length]), scale), [expected]

    lengths = launches.offsets_of(keys.length)
    result = run(launches.attend_packed(q, keys, values, lengths, scale), trial)
    return result[0] if result else None
