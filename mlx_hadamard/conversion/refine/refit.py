"""Solves the decoder layers' linears again in sequence, so that each takes back earlier errors.

The written model runs twice side by side: as it is, and with the weights that it had before they
were rounded. What a linear's output lacks in the first run is regressed on its input there. It is
then rounded toward its own weights plus a share of that correction. A linear whose output is added
to the residual stream also makes up for what the stream lacks.

Aiming at the original's outputs from quantized inputs is from "GPTAQ" (Li et al., 2025).
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ... import kernels
from ...checkpoint.building import Weights
from ...checkpoint.loading import Checkpoint
from ...checkpoint.streaming import read_weights_of, release
from ...kernels import Matrix
from ...models.acceleration import accelerate
from ...models.families import family_of
from ...models.hooks import Hook, hooked
from ...models.layers import matrix_of, rotation_of
from ...quant.factors import divided, factorize, plus_diagonal
from ...quant.feedback import quantize
from ...rotate.balance import Transform
from ..calibrate.layerwise import read_outer_weights, windows_at_once
from ..calibrate.statistics import Moments
from ..job import Job
from ..journal import Journal
from ..recipe import TOKENS_PER_COLUMN
from ..solve.unrounded import Unrounded, unrounded_entry

_RIDGE = 0.2


def _entry(path: str) -> str:
    return f"refit-{path}"


def _evaluated(x: mx.array) -> mx.array:
    mx.eval(x)
    return x


def _by_token(x: mx.array) -> mx.array:
    return x.reshape(-1, x.shape[-1]).astype(mx.float32)


def _first_hidden(model: nn.Module, windows: np.ndarray) -> mx.array:
    """What `model` gives its first decoder layer."""
    seen = []

    def skip(_call: Hook, x: mx.array, *_: Any, **__: Any) -> mx.array:
        seen.append(x)
        return x[:1, :1]

    with hooked((layer, skip) for layer in model.layers), kernels.reference_only():
        model(mx.array(windows))  # lazily, so that no logits are computed
    return _evaluated(seen[0])


class _Seen(NamedTuple):
    """By a linear, on one slice of the windows."""

    x: mx.array  # before its transform
    stream: mx.array  # to which its output is added, if it is


@dataclass(frozen=True)
class _Layer:
    """A decoder layer that can run with its rounded weights, or with the `exact` ones."""

    call: Callable[[mx.array], mx.array]
    linears: dict[str, nn.Module]
    unrounded: dict[str, Unrounded]

    def _exact_product(self, path: str, _call: Hook, x: mx.array) -> mx.array:
        linear = self.linears[path]
        matrix = Matrix(self.unrounded[path].weight, bias=linear.get("bias"))
        return kernels.linear(x, matrix, None, rotation_of(linear))

    def run(self, x: mx.array, exact: bool, hooks: dict[str, Hook] | None = None) -> mx.array:
        own = {path: partial(self._exact_product, path) for path in self.linears} if exact else {}
        with hooked((self.linears[path], hook) for path, hook in (own | (hooks or {})).items()):
            return self.call(x)

    def watch(self, path: str, x: mx.array, exact: bool, last: bool) -> _Seen:
        """The `last` linear's stream is all else that the layer gives, and another's is `x`."""
        inputs = []
        with contextlib.ExitStack() as rest:

            def without_product(_call: Hook, own: mx.array) -> mx.array:
                inputs.append(own)
                if not last:  # what follows stays lazy, and is never computed
                    rest.enter_context(kernels.reference_only())
                rows = matrix_of(self.linears[path]).shape[0]
                return mx.zeros((*own.shape[:-1], rows), own.dtype)

            result = self.run(x, exact, {path: without_product})
        return _Seen(_by_token(inputs[0]), _by_token(result if last else x))


def _corrected(
    layer: _Layer, paths: tuple[str, ...], pairs: Iterator[list[_Seen]], writes: bool, job: Job
) -> Weights:
    """New tensors for linears that share an input. `pairs` has what they get, and should get."""
    first = layer.linears[paths[0]]
    rotation, rounding = rotation_of(first), matrix_of(first).input_scheme
    # The Hessian is taken before any transform, so that it is damped in the source's channels.
    fused = job.source.residual_rotation if paths[0] in job.source.rotated_inputs else None
    multiplier = layer.unrounded[paths[0]].multiplier if rotation or fused is not None else None
    moments, products, noise, tokens = Moments(rotation=fused), mx.array(0.0), mx.array(0.0), 0
    for ours, exact in pairs:
        x = kernels.transform(ours.x, rotation=rotation, scheme=rounding)
        lacking, weights = kernels.transform(exact.x, rotation=rotation) - x, mx.ones((len(x), 1))
        if writes:
            writer = Matrix(layer.unrounded[paths[0]].weight.astype(mx.float32))
            lacking = kernels.linear(lacking, writer, residual=exact.stream - ours.stream)
            # The next norm sees a token's error against its size, which for a few is enormous.
            stream = kernels.linear(x, writer, residual=ours.stream)
            weights = mx.rsqrt(mx.square(stream).mean(axis=1, keepdims=True) + 1e-12)
        seen = ours.x * weights
        moments.add(seen if rotation or multiplier is None else seen / multiplier)
        if rounding:
            lost = (x - kernels.transform(ours.x, rotation=rotation)) * weights
            noise = _evaluated(noise + mx.square(lost).sum(axis=0))
        products = _evaluated(products + (lacking * mx.square(weights)).T @ x)
        tokens += len(x)
    hessian = moments.channels().damped(moments.hessian())
    if multiplier is not None:
        block = rotation.block if rotation else 1
        hessian = Transform(mx.ones(len(hessian)), multiplier, block).of_hessian(hessian)
    hessian = plus_diagonal(hessian, noise / tokens)
    tensors: Weights = {}
    del moments
    correction = products / (tokens + TOKENS_PER_COLUMN * len(hessian))
    ridge = factorize(hessian, 1, _RIDGE)
    correction = divided(correction, ridge) if ridge else mx.zeros_like(correction)
    for path in paths:
        (dense, info, _), scheme = layer.unrounded[path], matrix_of(layer.linears[path]).scheme
        assert scheme is not None
        aim = dense + (correction if writes else dense @ correction)
        new = quantize(aim, factorize(hessian, scheme.group_size), scheme, job.dtype, info=info)
        tensors |= {f"{path}.{name}": x for name, x in new.tensors.items()}
    return tensors


def _writers(job: Job, stage: str) -> tuple[str | None, str | None]:
    """The attention's and the MLP's linear whose output is added to the residual stream as is."""
    family = family_of(job.source.checkpoint.config)
    if family is None or family.mlp.post_norm:
        return None, None
    attention, mlp = (f"{stage}.{s.module}.{s.output}" for s in (family.attention, family.mlp))
    return attention, mlp


def refit(job: Job, written: Checkpoint, windows: np.ndarray, journal: Journal) -> Weights:
    """The tensors of `written` that change."""
    layout, stages = job.source.layout, list(job.source.layout.decoder_layers)
    kept = (tuple(p for p in group if journal.read(unrounded_entry(p))) for group in layout.groups)
    groups = [group for group in kept if group]
    if not groups:
        return {}
    original, model = (
        accelerate(checkpoint.plain_model(), checkpoint.config, lazy=True)
        for checkpoint in (job.source.checkpoint, written)
    )
    modules, step = dict(model.named_modules()), windows_at_once(layout, windows.shape[1])
    bounds = list(range(step, len(windows), step))
    read_outer_weights(original, layout)
    read_outer_weights(model, layout)
    wanted = [*mx.split(_first_hidden(original, windows), bounds)]
    release(original.modules())

    def run_layer(stage: str, call: Hook, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        job.progress("Refitting blocks", stages.index(stage), len(stages))
        read_weights_of(modules[stage])
        own = [group for group in groups if layout.stage_of(group[0]) == stage]
        layer = _Layer(
            call=lambda part: call(part, *args, **kwargs),
            linears={path: modules[path] for group in own for path in group},
            unrounded={p: Unrounded.load(journal, p, job, x.dtype) for group in own for p in group},
        )
        slices, writers = mx.split(x, bounds), _writers(job, stage)
        for paths in own:
            if journal.read(_entry(paths[0])) is None:
                watch = partial(layer.watch, paths[0], last=paths[0] == writers[1])
                pairs = (
                    [watch(ours, exact=False), watch(exact, exact=True)]
                    for ours, exact in zip(slices, wanted, strict=True)
                )
                new = _corrected(layer, paths, pairs, paths[0] in writers, job)
                journal.save(_entry(paths[0]), True, new)
            for key, tensor in journal.tensors(_entry(paths[0])).items():
                path, _, name = key.rpartition(".")
                modules[path][name] = tensor
        wanted[:] = (_evaluated(layer.run(part, exact=True)) for part in wanted)
        results = [_evaluated(layer.run(part, exact=False)) for part in slices]
        release(modules[stage].modules())
        return results[0][:1, :1] if stage == stages[-1] else _evaluated(mx.concatenate(results))

    with hooked((modules[stage], partial(run_layer, stage)) for stage in stages):
        model(mx.array(windows))
    job.progress("Refitting blocks", len(stages), len(stages))
    done = (group for group in groups if journal.read(_entry(group[0])))
    return {key: x for group in done for key, x in journal.tensors(_entry(group[0])).items()}
