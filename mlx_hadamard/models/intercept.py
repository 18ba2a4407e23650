"""Watches or changes what a module is called with."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from ..portable import extend

LINEARS = (nn.Linear, nn.QuantizedLinear)
TABLES = (nn.Embedding, nn.QuantizedEmbedding)
EXPERTS = (SwitchLinear, QuantizedSwitchLinear)
ROTATABLE = (*LINEARS, *TABLES, *EXPERTS)

# Called with the module's own method, then the arguments. Returns what the module should.
Handler = Callable[..., Any]


class _InterceptedCall(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handler(super().__call__, *args, **kwargs)


class _InterceptedHead(nn.Module):
    def as_linear(self, x: mx.array) -> mx.array:
        return self._handler(super().as_linear, x)


class _InterceptedLookup(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._lookup_handler(super().__call__, *args, **kwargs)


def intercept_lookup(table: nn.Module, handler: Handler) -> None:
    extend(table, _InterceptedLookup)
    table._lookup_handler = handler


def intercept(module: nn.Module, handler: Handler) -> None:
    """Route the module's calls through `handler`. For an embedding, only its use as a head."""
    extend(module, _InterceptedHead if isinstance(module, TABLES) else _InterceptedCall)
    module._handler = handler
