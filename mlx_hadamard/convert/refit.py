"""Solves each block's last layer again, so that it takes back errors from before it.

The original and the quantized model run side by side. What the quantized residual stream lacks
after a block is regressed on the input of the block's last layer, whose output adds to that
stream. The layer is then rounded toward its own weights plus a share of that correction.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .. import kernels
from ..kernels import Matrix
from ..models.building import Weights
from ..models.intercept import Handler, intercept
from ..models.layers import matrix_of, rotation_of
from ..models.loading import Checkpoint, accelerate
from ..models.streaming import release
from ..quant.solver import divided, factorize, quantize
from .job import Job
from .journal import Journal
from .statistics import Moments
from .stream import windows_at_once
from .targets import last_layer

# The regression has an unknown for each of the layer's columns, so part of what it finds is noise.
# With this many tokens for each, that part is half, and so half of the correction is taken.
_TOKENS_PER_COLUMN = 24
_RIDGE = 0.2


def dense_entry(path: str) -> str:
    """The journal's entry with a layer's rotated weights, before any rounding."""
    return f"dense-{path}"


def _entry(path: str) -> str:
    return f"refit-{path}"


def _evaluated(x: mx.array) -> mx.array:
    mx.eval(x)
    return x


def _first_hidden(model: nn.Module, windows: np.ndarray, blocks: list[str]) -> mx.array:
    """What `model` gives its first block. It is spent afterwards."""
    seen, modules = [], dict(model.named_modules())

    def skip(_call: Handler, x: mx.array, *_: Any, **__: Any) -> mx.array:
        seen.append(x)
        return x[:1, :1]

    for path in blocks:
        intercept(modules[path], skip)
    with kernels.reference_only():  # so that no logits are computed
        model(mx.array(windows))
    return _evaluated(seen[0])


def _corrected(
    dense: mx.array, old: Matrix, pairs: Iterator[tuple[mx.array, ...]], job: Job
) -> Matrix:
    """`pairs` gives inputs, the outputs wanted for them, and the original's residual stream."""
    moments, products, tokens = Moments(), mx.array(0.0), 0
    for x, wanted, stream in pairs:
        # The next norm sees a token's error against its size, which for a few is enormous.
        weights = mx.rsqrt(mx.square(stream).mean(axis=1, keepdims=True) + 1e-12)
        moments.add(x := x * weights)
        products = _evaluated(products + (wanted * weights).T @ x)
        tokens += len(x)
    assert old.grid is not None
    hessian, size = moments.hessian(), old.grid.group_size
    if ridge := factorize(hessian, size, _RIDGE):
        dense = dense + divided(products / (tokens + _TOKENS_PER_COLUMN * len(hessian)), ridge)
    return quantize(dense, factorize(hessian, size), old.grid, job.dtype)


def _refit_block(
    path: str, run: Handler, layer: nn.Module, wanted: list[mx.array], job: Job, journal: Journal
) -> list[mx.array]:
    """`run(i)` is the quantized block on slice i. Returns that, with the layer's new weights."""
    old, rotation, inputs = matrix_of(layer), rotation_of(layer), []

    def without_product(_call: Handler, x: mx.array) -> mx.array:
        inputs.append(kernels.transform(x, None, rotation, False, old.input_grid))
        zeros = mx.zeros((*x.shape[:-1], old.shape[0]), x.dtype)
        return zeros if old.bias is None else zeros + old.bias

    intercept(layer, without_product)
    rest = [_evaluated(run(index)) for index in range(len(wanted))]
    if journal.own_facts(_entry(path)) is None:
        dense = journal.tensors(dense_entry(path))["weight"]

        def pairs() -> Iterator[tuple[mx.array, ...]]:
            for arrays in zip(inputs, wanted, rest, strict=True):
                x, stream, ours = (a.reshape(-1, a.shape[-1]).astype(mx.float32) for a in arrays)
                yield x, stream - kernels.linear(x, Matrix(dense), residual=ours), stream

        new = _corrected(dense, old, pairs(), job)
        parts = {"weight": new.weight, "scales": new.scales, "biases": new.biases}
        tensors = {f"{path}.{name}": x for name, x in parts.items() if x is not None}
        journal.save(_entry(path), True, tensors)
    parts = {key.rpartition(".")[2]: x for key, x in journal.tensors(_entry(path)).items()}
    new = replace(old, bias=None, input_grid=None, **parts)  # type: ignore[arg-type]
    return [
        _evaluated(kernels.linear(x, new, residual=y)) for x, y in zip(inputs, rest, strict=True)
    ]


def refit(job: Job, written: Checkpoint, windows: np.ndarray, journal: Journal) -> Weights:
    """The tensors of `written` that change. There are none if no block has such a last layer."""
    layout, blocks = job.source.layout, list(job.source.layout.blocks)

    def opened(checkpoint: Checkpoint) -> nn.Module:
        return accelerate(checkpoint.plain_model(), checkpoint.config, merged=False)

    original, model = opened(job.source.checkpoint), opened(written)
    theirs, ours = dict(original.named_modules()), dict(model.named_modules())
    last = {block: last_layer(job.source, block) for block in blocks}
    last = {b: path for b, path in last.items() if path and journal.own_facts(dense_entry(path))}
    if not last:
        return {}
    step = windows_at_once(layout, windows.shape[1])
    bounds = list(range(step, len(windows), step))
    wanted = [*mx.split(_first_hidden(opened(job.source.checkpoint), windows, blocks), bounds)]

    def run_block(block: str, call: Handler, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        job.progress("Refitting blocks", blocks.index(block), len(blocks))
        wanted[:] = (_evaluated(theirs[block](part, *args, **kwargs)) for part in wanted)
        slices = mx.split(x, bounds)

        def run(index: int) -> mx.array:
            return call(slices[index], *args, **kwargs)

        if path := last.get(block):
            results = _refit_block(path, run, ours[path], wanted, job, journal)
        else:
            results = [_evaluated(run(index)) for index in range(len(slices))]
        release([*theirs[block].modules(), *ours[block].modules()])
        return results[0][:1, :1] if block == blocks[-1] else _evaluated(mx.concatenate(results))

    for block in blocks:
        intercept(ours[block], partial(run_block, block))
    model(mx.array(windows))
    job.progress("Refitting blocks", len(blocks), len(blocks))
    return {k: x for path in last.values() for k, x in journal.tensors(_entry(str(path))).items()}
