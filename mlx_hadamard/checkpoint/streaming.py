"""Runs a model while holding only one decoder layer's weights."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..models.acceleration import accelerate
from ..models.hooks import Hook, hooked
from ..models.layers import ROTATABLE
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


def _releasing(layer: nn.Module, calls: int, inner: Hook) -> Hook:
    def hook(call: Hook, *args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        read_weights_of(layer)
        result, calls = inner(call, *args, **kwargs), calls - 1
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
    # A hook for each decoder layer and each linear, which first takes its path and the module.
    watch: Callable[..., Any] | None = None

    def __call__(self, tokens: mx.array, cache: None = None) -> mx.array:
        model = self.checkpoint.plain_model()
        accelerate(model, self.checkpoint.config, lazy=True)
        modules = dict(model.named_modules())

        def watched(path: str) -> Hook:
            return partial(self.watch, path, modules[path]) if self.watch else operator.call

        hooks = {
            path: _releasing(modules[path], n, watched(path)) for path, n in self.calls.items()
        }
        if self.watch:
            hooks |= {
                path: watched(path) for path, x in modules.items() if isinstance(x, ROTATABLE)
            }
        with hooked((modules[path], hook) for path, hook in hooks.items()):
            logits = model(tokens)
        mx.eval(logits)
        release(modules.values())
        return logits
