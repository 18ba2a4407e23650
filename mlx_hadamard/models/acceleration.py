"""Puts one of mlx-lm's models on the kernels."""

from collections import Counter
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from .. import kernels
from ..errors import InputError
from ..model_file.layers import TRANSFORM_TENSORS
from .compiling import install_program, interpret_layers
from .families import family_of
from .layers import accelerate_layers, evaluate_derived_arrays, remember_operands
from .rebinding import attend_on_kernels, chunk_delta_rules
from .settings import Config, base_config, text_config

_ACTIVATIONS: dict[str, Any] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu",
}


def main_dtype(model: nn.Module) -> mx.Dtype:
    """The floating-point type that most of the model is stored in."""
    sizes: Counter[mx.Dtype] = Counter()
    for name, tensor in tree_flatten(model.parameters()):
        if mx.issubdtype(tensor.dtype, mx.floating) and not name.endswith(TRANSFORM_TENSORS):
            sizes[tensor.dtype] += tensor.size
    return max(sizes, key=sizes.__getitem__, default=mx.float32)


def accelerate(
    model: nn.Module, config: Config, *, lazy: bool = False, gelu: str = "mlx"
) -> nn.Module:
    """A described family gets a program, which reads the weights now.

    With `lazy` they stay on the disk, and each decoder layer and each linear layer is still called.
    """
    family, settings = family_of(base_config(config)), text_config(config)
    named = (settings.get(family.activation_key) or family.activation) if family else ""
    function = _ACTIVATIONS.get(named)
    if gelu == "mpsgraph" and function != "gelu_tanh":
        raise InputError(
            "--gelu mpsgraph is for a model with tanh GELU and a fast path, such as Gemma or "
            "GPT-2. Use --gelu mlx, the default."
        )
    accelerate_layers(model, kernels.compute_dtype(main_dtype(model)))
    chunk_delta_rules(model)
    if family and function:
        activation = kernels.Activation(function, family.mlp.gated)
        if not lazy:
            install_program(model, family, activation, gelu == "mpsgraph")
        elif family.plain:
            interpret_layers(model, family, activation)
    if lazy and kernels.on_cpu():
        attend_on_kernels(model)
    if not lazy:
        remember_operands(model)
        evaluate_derived_arrays(model, model)
    return model
