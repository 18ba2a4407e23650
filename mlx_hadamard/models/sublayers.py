"""The fast path for a decoder layer that holds more than plain attention and an MLP.

mlx-lm's own code still reads its prompts. Only the linears that share an input are merged.
"""

import itertools
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..kernels import Projection
from ..portable.layers import extend
from .families import Sublayer, child
from .layers import TunedLinear, matrix_of
from .projection import Activated, Projector, Separate, Step
from .snapshot import Snapshot

# The input of the module that is running, and by the id of each of its layers, what that gives.
_computed: ContextVar[tuple[mx.array | None, dict[int, mx.array]]] = ContextVar(
    "computed",
    default=(None, {}),  # noqa: B039  (it is replaced, never changed)
)


class _Sibling(nn.Module):
    """Mixin for a linear layer whose parent may have computed its result already."""

    def __call__(self, x: mx.array) -> mx.array:
        shared, results = _computed.get()
        return results[id(self)] if x is shared and id(self) in results else super().__call__(x)


class _MergedInputs(nn.Module):
    """Mixin for a module whose input linears run as one matmul before its own code does."""

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        if not self._snapshot.matches(self):
            return super().__call__(x, *args, **kwargs)
        layers = [self[name] for name in self._names]
        bounds = list(itertools.accumulate(matrix_of(layer).shape[0] for layer in layers[:-1]))
        parts = mx.split(self._step(x, None), bounds, axis=-1)
        token = _computed.set((x, dict(zip(map(id, layers), parts, strict=True))))
        try:
            return super().__call__(x, *args, **kwargs)
        finally:
            _computed.reset(token)


class _FastMLP(nn.Module):
    """Mixin for an MLP: one matmul in, then the activation and the transform inside the second."""

    def __call__(self, x: mx.array) -> mx.array:
        first: Step = self._first
        second: Step = self._second
        if not self._snapshot.matches(self):
            first = Separate(None, [self[name] for name in self._sublayer.inputs])
            second = self._activated(Separate, self[self._sublayer.output])
        return second(first(x, None), None)


def speed_up(
    decoder_layer: nn.Module, sublayer: Sublayer, activated: Activated, merge: Projector
) -> None:
    module = child(decoder_layer, sublayer.module)
    assert module is not None
    names = tuple(name for name in sublayer.inputs if name in module)
    layers = [module[name] for name in names]
    if sublayer.output is None or not all(isinstance(layer, TunedLinear) for layer in layers):
        return
    step = merge(None, layers)
    if sublayer.gated:
        extend(module, _FastMLP)
        vars(module).update(_sublayer=sublayer, _activated=activated, _first=step)
        module._second = activated(merge, module[sublayer.output])
    elif isinstance(step, Projection) and len(layers) > 1:
        for layer in layers:
            extend(layer, _Sibling)
        extend(module, _MergedInputs)
        vars(module).update(_names=names, _step=step)
    else:
        return
    module._snapshot = Snapshot(module)
