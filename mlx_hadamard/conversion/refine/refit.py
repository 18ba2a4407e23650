"""Solves each decoder layer's last linear again, so that it takes back errors from before it.

The original and the quantized model run side by side. What the quantized residual stream lacks
after a decoder layer is regressed on the input of its last linear, whose output adds to that
stream. That linear is then rounded toward its own weights plus a share of the correction.

Aiming at the original's outputs from quantized inputs is from "GPTAQ" (Li et al., 2025).
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ... import kernels
from ...checkpoint.building import Weights
from ...checkpoint.loading import Checkpoint
from ...checkpoint.streaming import release
from ...kernels import Matrix
from ...models.acceleration import accelerate
from ...models.hooks import Hook, hooked
from ...models.layers import matrix_of, rotation_of
from ...quant.codecs.protocol import Use
from ...quant.feedback import divided, factorize, quantize
from ..calibrate.layerwise import read_outer_weights, read_weights_of, windows_at_once
from ..calibrate.sensitivity import Sensitivity
from ..calibrate.statistics import Moments
from ..job import Job
from ..journal import Journal
from ..solve.plan import last_linear
from ..solve.stages import dense_entry

# The regression has an unknown for each of the layer's columns, so part of what it finds is noise.
# With this many tokens for each, that part is half, and so half of the correction is taken.
_TOKENS_PER_COLUMN = 24
_RIDGE = 0.2


def _entry(path: str) -> str:
    return f"refit-{path}"


def _evaluated(x: mx.array) -> mx.array:
    mx.eval(x)
    return x


def _first_hidden(model: nn.Module, windows: np.ndarray) -> mx.array:
    """What `model` gives its first decoder layer."""
    seen = []

    def skip(_call: Hook, x: mx.array, *_: Any, **__: Any) -> mx.array:
        seen.append(x)
        return x[:1, :1]

    with hooked((layer, skip) for layer in model.layers), kernels.reference_only():
        model(mx.array(windows))  # lazily, so that no logits are computed
    return _evaluated(seen[0])


def _corrected(
    dense: mx.array, old: Matrix, pairs: Iterator[tuple[mx.array, ...]], use: Use, job: Job
) -> Matrix:
    """`pairs` gives inputs, the outputs wanted for them, and the original's residual stream."""
    moments, products, tokens = Moments(), mx.array(0.0), 0
    for x, wanted, stream in pairs:
        # The next norm sees a token's error against its size, which for a few is enormous.
        weights = mx.rsqrt(mx.square(stream).mean(axis=1, keepdims=True) + 1e-12)
        moments.add(x := x * weights)
        products = _evaluated(products + (wanted * weights).T @ x)
        tokens += len(x)
    assert old.scheme is not None
    hessian, size = moments.hessian(), old.scheme.group_size
    if ridge := factorize(hessian, size, _RIDGE):
        dense = dense + divided(products / (tokens + _TOKENS_PER_COLUMN * len(hessian)), ridge)
    return quantize(dense, factorize(hessian, size), old.scheme, job.dtype, use=use)


def _refit_linear(
    path: str,
    run: Hook,
    layer: nn.Module,
    wanted: list[mx.array],
    *,
    job: Job,
    sensitivity: Sensitivity,
    journal: Journal,
) -> list[mx.array]:
    """`run(i)` is the quantized decoder layer on slice i. Returns that, with new weights."""
    old, rotation, inputs = matrix_of(layer), rotation_of(layer), []

    def without_product(_call: Hook, x: mx.array) -> mx.array:
        inputs.append(kernels.transform(x, rotation=rotation, scheme=old.input_scheme))
        zeros = mx.zeros((*x.shape[:-1], old.shape[0]), x.dtype)
        return zeros if old.bias is None else zeros + old.bias

    with hooked([(layer, without_product)]):
        rest = [_evaluated(run(index)) for index in range(len(wanted))]
    if journal.read(_entry(path)) is None:
        dense = journal.tensors(dense_entry(path))["weight"]

        def pairs() -> Iterator[tuple[mx.array, ...]]:
            for arrays in zip(inputs, wanted, rest, strict=True):
                x, stream, ours = (a.reshape(-1, a.shape[-1]).astype(mx.float32) for a in arrays)
                yield x, stream - kernels.linear(x, Matrix(dense), residual=ours), stream

        use = Use(dense.shape, seed=job.target.seed, gradients=sensitivity.channels.get(path))
        new = _corrected(dense, old, pairs(), use, job)
        tensors = {f"{path}.{name}": x for name, x in new.tensors.items()}
        journal.save(_entry(path), True, tensors)
    parts = {key.rpartition(".")[2]: x for key, x in journal.tensors(_entry(path)).items()}
    new = old.with_tensors(parts, bias=None, input_scheme=None)
    return [
        _evaluated(kernels.linear(x, new, residual=y)) for x, y in zip(inputs, rest, strict=True)
    ]


def refit(
    job: Job, written: Checkpoint, windows: np.ndarray, sensitivity: Sensitivity, journal: Journal
) -> Weights:
    """The tensors of `written` that change. There are none without such a last linear."""
    layout, stages = job.source.layout, list(job.source.layout.decoder_layers)

    def opened(checkpoint: Checkpoint) -> nn.Module:
        return accelerate(checkpoint.plain_model(), checkpoint.config, merged=False)

    original, model = opened(job.source.checkpoint), opened(written)
    theirs, ours = dict(original.named_modules()), dict(model.named_modules())
    last = {stage: last_linear(job.source, stage) for stage in stages}
    last = {b: path for b, path in last.items() if path and journal.read(dense_entry(path))}
    if not last:
        return {}
    step = windows_at_once(layout, windows.shape[1])
    bounds = list(range(step, len(windows), step))
    read_outer_weights(original, layout)
    read_outer_weights(model, layout)
    wanted = [*mx.split(_first_hidden(original, windows), bounds)]

    def run_layer(stage: str, call: Hook, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        job.progress("Refitting blocks", stages.index(stage), len(stages))
        read_weights_of(theirs[stage], ours[stage])
        wanted[:] = (_evaluated(theirs[stage](part, *args, **kwargs)) for part in wanted)
        slices = mx.split(x, bounds)

        def run(index: int) -> mx.array:
            return call(slices[index], *args, **kwargs)

        if path := last.get(stage):
            results = _refit_linear(
                path, run, ours[path], wanted, job=job, sensitivity=sensitivity, journal=journal
            )
        else:
            results = [_evaluated(run(index)) for index in range(len(slices))]
        release([*theirs[stage].modules(), *ours[stage].modules()])
        return results[0][:1, :1] if stage == stages[-1] else _evaluated(mx.concatenate(results))

    with hooked((ours[stage], partial(run_layer, stage)) for stage in stages):
        model(mx.array(windows))
    job.progress("Refitting blocks", len(stages), len(stages))
    return {k: x for path in last.values() for k, x in journal.tensors(_entry(str(path))).items()}
