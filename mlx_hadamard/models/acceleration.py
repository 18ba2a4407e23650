"""Puts one of mlx-lm's plain models on the kernels."""

from collections import Counter
from types import ModuleType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from .. import kernels
from ..portable.layers import TRANSFORM_TENSORS
from .delta_rule import chunk_delta_rules
from .fast_path import install_fast_path
from .layers import remember_operands, tune_layers
from .settings import Config, base_config


def main_dtype(model: nn.Module) -> mx.Dtype:
    """The floating-point type that most of the model is stored in."""
    sizes: Counter[mx.Dtype] = Counter()
    for name, tensor in tree_flatten(model.parameters()):
        if mx.issubdtype(tensor.dtype, mx.floating) and not name.endswith(TRANSFORM_TENSORS):
            sizes[tensor.dtype] += tensor.size
    return max(sizes, key=sizes.__getitem__, default=mx.float32)


def _derived_arrays(model: nn.Module) -> list[mx.array]:
    """All that the model holds besides its parameters, such as RoPE's frequencies."""
    seen = {id(tensor) for _, tensor in tree_flatten(model.parameters())}
    pending: list[Any] = [model]
    arrays = []
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, mx.array):
            arrays.append(value)
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
        pending += getattr(value, "__dict__", {}).values()
    return arrays


def accelerate(
    model: nn.Module, config: Config, *, merged: bool = True, gelu: str = "mlx"
) -> nn.Module:
    """Put a plain model on the kernels."""
    tune_layers(model, kernels.compute_dtype(main_dtype(model)))
    chunk_delta_rules(model)
    install_fast_path(model, base_config(config), merged, gelu)
    if merged:
        remember_operands(model)
        mx.eval(_derived_arrays(model))  # only the thread that made a lazy array can compute it
    return model
