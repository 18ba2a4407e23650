"""Linear layers that read one input, run as one step with the norm or activation before them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn

from .. import kernels
from ..kernels import Activation, Projection, Prologue, mpsgraph
from ..quant.codecs.registry import stack
from .layers import TunedLinear, matrix_of, rotation_of

# Takes an input, and a residual to add to the output.
Step = Callable[[mx.array, mx.array | None], mx.array]
# `Separate` or a `Merger`.
Projector = Callable[[Prologue, list[nn.Module]], Step]


class Merged(Projection):
    """A `Step` that is a single kernel operation."""

    def __call__(self, x: mx.array, residual: mx.array | None) -> mx.array:
        return kernels.linear(x, self.matrix, self.before, self.rotation, residual)


@dataclass(frozen=True)
class Separate:
    """A `Step` that calls each layer, which may be an adapter or have its own bits."""

    before: Prologue
    layers: list[nn.Module]

    def __call__(self, x: mx.array, residual: mx.array | None) -> mx.array:
        x = kernels.transform(x, self.before)
        y = mx.concatenate([layer(x) for layer in self.layers], axis=-1)
        return y if residual is None else y + residual


@dataclass(frozen=True)
class AfterMPSGraph:
    """A `Step` whose GELU runs in MPSGraph, and the rest in `step`."""

    gated: bool
    step: Step

    def __call__(self, x: mx.array, residual: mx.array | None) -> mx.array:
        if not self.gated:
            return self.step(mpsgraph.gelu(x), residual)
        gate, up = mx.split(x, 2, axis=-1)
        return self.step(mpsgraph.gelu(gate) * up, residual)


@dataclass(frozen=True)
class Activated:
    """Makes the `Step` of an MLP's activation and output layer."""

    activation: Activation
    gelu: str

    def __call__(self, project: Projector, layer: nn.Module) -> Step:
        if self.gelu == "mpsgraph":
            return AfterMPSGraph(self.activation.gated, project(None, [layer]))
        return project(self.activation, [layer])


def _same_rotation(first: nn.Module, other: nn.Module) -> bool:
    ours, theirs = rotation_of(first), rotation_of(other)
    if ours is None or theirs is None:
        return ours is theirs
    return ours.block == theirs.block and bool(mx.array_equal(ours.multiplier, theirs.multiplier))


def _merge(layers: list[nn.Module]) -> Merged | None:
    """Stack the layers' rows if they are alike. Each layer keeps a view, so no memory is added."""
    tuned = all(isinstance(layer, TunedLinear) for layer in layers)
    alike = tuned and all(_same_rotation(layers[0], other) for other in layers[1:])
    if not alike or (matrix := stack(list(map(matrix_of, layers)))) is None:
        return None
    arrays = matrix.tensors | ({} if matrix.bias is None else {"bias": matrix.bias})
    for name, stacked in arrays.items():
        start = 0
        for layer in layers:
            end = start + len(layer[name])
            layer[name], start = stacked[start:end], end
    rotation = rotation_of(layers[0])
    mx.eval(arrays, layers, rotation.multiplier if rotation else [])
    return Merged(None, rotation, matrix)


class Merger:
    """A `Projector` that stacks the same layers only once."""

    def __init__(self) -> None:
        self._made: dict[tuple[int, ...], Merged | None] = {}

    def __call__(self, before: Prologue, layers: list[nn.Module]) -> Step:
        if (key := tuple(map(id, layers))) not in self._made:
            self._made[key] = _merge(layers)
        merged = self._made[key]
        return Separate(before, layers) if merged is None else replace(merged, before=before)
