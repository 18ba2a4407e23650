"""Gives a model's layers a copy of mlx-lm's own code that calls quicker forms of its helpers.

So the rest of that code, and every other model in the process, stay mlx-lm's.
"""

import functools
import sys
import types
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import activations, base, switch_layers

from .. import compat, kernels
from ..kernels.delta_rule import gated_delta_update

_SWIGLU = kernels.Activation("silu", gated=True)


def _attention(
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> mx.array:
    plain = isinstance(keys, mx.array) and queries.ndim == keys.ndim == 4 and sinks is None
    if not plain or (isinstance(mask, mx.array) and mask.dtype != mx.bool_):
        return base.scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
    y = kernels.attention(queries, keys, values, scale, mask)
    return mx.unflatten(y, -1, (queries.shape[1], -1)).swapaxes(1, 2)


def _swiglu(gate: mx.array, x: mx.array) -> mx.array:
    if gate.shape != x.shape:
        return activations.swiglu(gate, x)
    return kernels.transform(mx.concatenate([gate, x], axis=-1), _SWIGLU)


_FOR_A_CPU = {
    "scaled_dot_product_attention": (base.scaled_dot_product_attention, _attention),
    "swiglu": (activations.swiglu, _swiglu),
}


@functools.cache
def _rebound_class(kind: type, helpers: tuple[tuple[str, Any], ...]) -> type:
    owner = next((x for x in kind.__mro__ if x.__module__.startswith("mlx_lm.models.")), object)
    methods = {
        name: compat.rebound(x, **used)
        for name, x in vars(owner).items()
        if isinstance(x, types.FunctionType)
        and (used := {key: new for key, new in helpers if key in x.__code__.co_names})
    }
    if not methods:
        return kind
    rebound = type(owner.__name__, (owner,), methods)
    return rebound if kind is owner else type(kind.__name__, (kind, rebound), {})  # below mixins


def _rebind(module: nn.Module, *helpers: tuple[str, Any]) -> None:
    module.__class__ = _rebound_class(type(module), helpers)  # type: ignore[arg-type]


def chunk_delta_rules(model: nn.Module) -> None:
    """Wherever mlx-lm would loop over the tokens. Its choice of Metal's kernel stays."""
    for module in model.modules():
        if "A_log" in module:
            _rebind(module, ("gated_delta_update", gated_delta_update))


def attend_on_kernels(model: nn.Module) -> None:
    """And gate on them. On a CPU, MLX's scalar `exp` would take most of a conversion's time."""
    for module in model.modules():
        if type(module.get("activation")) is switch_layers.SwiGLU:  # all models share the default
            module.activation = switch_layers.SwiGLU()
    for module in model.modules():
        owners = (sys.modules.get(kind.__module__) for kind in type(module).__mro__)
        scope = next((vars(x) for x in owners if x and x.__name__.startswith("mlx_lm.models.")), {})
        own = [(name, new) for name, (old, new) in _FOR_A_CPU.items() if scope.get(name) is old]
        if "A_log" not in module:
            _rebind(module, *own)
