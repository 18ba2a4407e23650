"""Runs a model while holding only one decoder block's weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .intercept import Handler, intercept
from .loading import Checkpoint, accelerate


def release(modules: Iterable[nn.Module]) -> None:
    """Free the modules' weights now. The modules are spent."""
    for module in modules:
        vars(module).pop("_remembered", None)
        vars(module).pop("_handler", None)
        for name in [name for name, value in module.items() if isinstance(value, mx.array)]:
            module[name] = mx.zeros((0,))


def _releasing(block: nn.Module, calls: int) -> Handler:
    def handler(call: Handler, *args: Any, **kwargs: Any) -> Any:
        nonlocal calls
        result, calls = call(*args, **kwargs), calls - 1
        mx.eval(result)
        if not calls:
            release(block.modules())
        return result

    return handler


@dataclass(frozen=True)
class Streamed:
    """Stands in for a model without a cache. Each call reads the weights again, block by block."""

    checkpoint: Checkpoint
    calls: dict[str, int]  # by the path of each block: a looped model runs one several times

    def __call__(self, tokens: mx.array, cache: None = None) -> mx.array:
        model = accelerate(self.checkpoint.plain_model(), self.checkpoint.config, merged=False)
        modules = dict(model.named_modules())
        for path, calls in self.calls.items():
            intercept(modules[path], _releasing(modules[path], calls))
        logits = model(tokens)
        mx.eval(logits)
        release(modules.values())
        return logits
