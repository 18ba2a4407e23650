"""Linear layers that read one input, run as one step with the norm or activation before them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import kernels
from ..kernels import Activation, Projection, Prologue, Step, mpsgraph
from .layers import TunedLinear, matrix_of, rotation_of

_STACKED = ("weight", "bias", "scales", "biases")

# `Separate` or `merge`.
Projector = Callable[[Prologue, list[nn.Module]], Step]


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


def _layout(layer: nn.Module) -> object:
    dtypes = [layer[name].dtype if name in layer else None for name in _STACKED]
    matrix = matrix_of(layer)
    return matrix.grid, matrix.input_grid, dtypes, getattr(layer, "block", None)


def _alike(first: nn.Module, other: nn.Module) -> bool:
    if not isinstance(other, TunedLinear) or _layout(first) != _layout(other):
        return False
    return "signs" not in first or bool(mx.array_equal(first.multiplier, other.multiplier))


def merge(before: Prologue, layers: list[nn.Module]) -> Step:
    """Stack the layers' rows if they are alike. Each layer keeps a view, so no memory is added."""
    first = layers[0]
    if not isinstance(first, TunedLinear) or not all(_alike(first, other) for other in layers[1:]):
        return Separate(before, layers)
    stacked: dict[str, Any] = {}
    for name in filter(first.__contains__, _STACKED):
        stacked[name], start = mx.concatenate([layer[name] for layer in layers]), 0
        for layer in layers:
            end = start + len(layer[name])
            layer[name], start = stacked[name][start:end], end
    rotation = rotation_of(first)
    mx.eval(stacked, layers, rotation.multiplier if rotation else [])
    return Projection(before, rotation, replace(matrix_of(first), **stacked))
