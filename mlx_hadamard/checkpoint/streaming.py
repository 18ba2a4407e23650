"""Runs a model while holding only one decoder layer's weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..models.acceleration import accelerate
from ..models.hooks import Hook, hooked
from .loading import Checkpoint


def release(modules: Iterable[nn.Module]) -> None:
    """Free the modules' weights now, although others still hold the modules."""
    for module in modules:
        vars(module).pop("_remembered", None)
        for name in [name for name, value in module.items() if isinstance(value, mx.array)]:
            module[name] = mx.zeros((0,))


def read_weights_of(*modules: nn.Module) -> None:
    """Before they are used: Metal ends GPU work that waits for the disk for a few seconds."""
    for module in modules:
        for _, tensor in tree_flatten(module.parameters()):
            mx.eval(tensor)  # singly, since stacking experts holds them twice


def _releasing(layer: nn.Module, calls: int) -> Hook:
    def hook(call: Hook, *args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        read_weights_of(layer)
        result, calls = call(*args, **kwargs), calls - 1
        mx.eval(result)
        if not calls:
            release(layer.modules())
        return result

    return hook


@dataclass(frozen=True)
class Streamed:
    """Stands in for a model without a cache. Each call reads the weights again, layer by layer."""

    checkpoint: Checkpoint
    calls: dict[str, int]  # by each decoder layer's path. A looped model runs one several times.
    in_float32: bool = False  # as a CPU always computes

    def __call__(self, tokens: mx.array, cache: None = None) -> mx.array:
        model = self.checkpoint.plain_model()
        if self.in_float32:
            model.set_dtype(mx.float32)
        accelerate(model, self.checkpoint.config, merged=False)
        modules = dict(model.named_modules())
        layers = ((modules[path], calls) for path, calls in self.calls.items())
        with hooked((layer, _releasing(layer, calls)) for layer, calls in layers):
            logits = model(tokens)
        mx.eval(logits)
        release(modules.values())
        return logits
