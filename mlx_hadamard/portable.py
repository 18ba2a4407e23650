"""Hadamard-rotated layers for any mlx-lm architecture. Written by mlx-hadamard (MIT licence).

A linear layer `y = W x` is stored as `y = (W T⁻¹) (T x)`, where

    T x = blockwise_hadamard(float32(x) * signs * input_scales)

An embedding stores its rows as `W T⁻¹` too, and multiplies each looked-up row by `T`,
so a table that is tied to the output head stays one tensor. An embedding or a head may be
centred: then `W` is stored without its mean row, which is added back in full precision.

This file is copied into every rotated checkpoint as its `model_file`. mlx-lm runs it outside any
package, so it imports only mlx and mlx-lm, and defines no dataclass.
"""

import functools
import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner.lora import LoRALinear, LoRASwitchLinear
from mlx_lm.utils import _get_classes

MODEL_TYPE = "mlx_hadamard"
CONFIG_KEY = "hadamard"
FORMAT_VERSION = 1
TRANSFORM_TENSORS = ("signs", "input_scales", "row_mean")


@functools.partial(mx.compile, shapeless=True)
def _scaled(x: mx.array, multiplier: mx.array) -> mx.array:
    return x.astype(mx.float32) * multiplier


def rotate(x: mx.array, multiplier: mx.array, block: int, transposed: bool = False) -> mx.array:
    """`(x * multiplier) @ H`, or `(x @ H) * multiplier` if transposed, computed in float32.

    H is block diagonal, with orthonormal Sylvester blocks. `block` must be a power of two that
    divides the width: MLX corrupts memory at some other sizes instead of raising.
    """
    if block == 1 or x.size == 0:
        return _scaled(x, multiplier).astype(x.dtype)
    y = x.astype(mx.float32) if transposed else _scaled(x, multiplier)
    y = mx.hadamard_transform(mx.unflatten(y, -1, (-1, block)), scale=1 / math.sqrt(block))
    y = y.flatten(-2)
    return (_scaled(y, multiplier) if transposed else y).astype(x.dtype)


@functools.cache
def _combined(mixin: type, base: type) -> type:
    return type(mixin.__name__ + base.__name__, (mixin, base), {})


def extend(module: nn.Module, mixin: type) -> None:
    """Give `module` the methods of `mixin`. Its parameters and `isinstance` answers stay."""
    if not isinstance(module, mixin):
        module.__class__ = _combined(mixin, type(module))  # type: ignore[arg-type]


def with_mean_product(layer: nn.Module, x: mx.array, y: mx.array) -> mx.array:
    """`y`, plus what the mean row of a centred layer adds to every output."""
    if "row_mean" not in layer:
        return y
    return y + (x * layer.row_mean).sum(axis=-1, keepdims=True).astype(y.dtype)


def _tensor_names(record: dict[str, Any]) -> tuple[str, ...]:
    return TRANSFORM_TENSORS if record.get("centred") else TRANSFORM_TENSORS[:-1]


class Rotated(nn.Module):
    """Mixin for a linear or expert layer, plain or quantized, whose input goes through T."""

    block: int

    @classmethod
    def attach(cls, module: nn.Module, block: int, **tensors: mx.array) -> None:
        extend(module, cls)
        module.block = block
        for name, tensor in tensors.items():
            module[name] = tensor
        module.freeze(keys=list(tensors), recurse=False)

    @property
    def multiplier(self) -> mx.array:
        return _scaled(self.input_scales, self.signs)

    def _rotate(self, x: mx.array, transposed: bool = False) -> mx.array:
        return rotate(x, self.multiplier, self.block, transposed)

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        return with_mean_product(self, x, super().__call__(self._rotate(x), *args, **kwargs))

    def _rotated_like_self(self, module: nn.Module) -> nn.Module:
        kind = RotatedTable if isinstance(self, RotatedTable) else Rotated
        kind.attach(module, self.block, **{k: self[k] for k in TRANSFORM_TENSORS if k in self})
        return module

    def to_quantized(self, *args: Any, **kwargs: Any) -> nn.Module:
        return self._rotated_like_self(super().to_quantized(*args, **kwargs))

    def to_lora(self, **settings: Any) -> nn.Module:
        if isinstance(self, RotatedTable):
            raise ValueError("LoRA cannot adapt a rotated embedding. Leave it out of `keys`.")
        kind = LoRASwitchLinear if self.weight.ndim == 3 else LoRALinear
        adapter = kind.from_base(self, **settings)
        extend(adapter, _RotatedAdapter)
        return adapter


class RotatedTable(Rotated):
    """Mixin for an embedding, plain or quantized, whose rows are stored rotated."""

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        rows = self._rotate(super(Rotated, self).__call__(x), transposed=True)
        return (rows + self.row_mean).astype(rows.dtype) if "row_mean" in self else rows

    def as_linear(self, x: mx.array) -> mx.array:
        return with_mean_product(self, x, super().as_linear(self._rotate(x)))


class _RotatedAdapter(nn.Module):
    """Mixin for a LoRA layer. It trains on unrotated inputs, so fusing must rotate its update."""

    lora_a: mx.array

    def fuse(self, dequantize: bool = False) -> nn.Module:
        base, trained = self.linear, self.lora_a
        inverse = 1 / base.multiplier
        if trained.ndim == 3:  # (experts, rank, width)
            self.lora_a = rotate(trained, inverse, base.block)
        else:  # (width, rank)
            self.lora_a = rotate(trained.T, inverse, base.block).T
        fused = super().fuse(dequantize)
        self.lora_a = trained
        return base._rotated_like_self(fused)


class _Checkpoint(nn.Module):
    """Mixin for the whole model: hands each rotated module its transform when weights load."""

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        transforms = {}
        for record in self._manifest():
            path = record["path"]
            for name in _tensor_names(record):
                stored = f"{path if name == 'row_mean' else record.get('shares', path)}.{name}"
                if stored not in weights:
                    raise ValueError(f"The checkpoint lacks the tensor {stored}.")
                transforms[f"{path}.{name}"] = weights[stored]
        rest = {key: value for key, value in weights.items() if key not in transforms}
        base_sanitize = getattr(super(), "sanitize", dict)
        return base_sanitize(rest) | transforms


class ModelArgs:
    """The config of the architecture underneath, and the list of rotated modules."""

    def __init__(self, config: dict[str, Any]) -> None:
        recipe = config[CONFIG_KEY]
        version = recipe["format_version"]
        if version != FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint has format version {version}, and this reader knows "
                f"{FORMAT_VERSION}. Upgrade mlx-hadamard."
            )
        self.modules = recipe["modules"]
        self.base_config = config | {"model_type": recipe["base_model_type"]}

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "ModelArgs":
        return cls(config)


def Model(args: ModelArgs) -> nn.Module:
    """mlx-lm's own model for the architecture, with the listed modules rotated."""
    model_class, args_class = _get_classes(args.base_config)
    model = model_class(args_class.from_dict(args.base_config))
    modules = dict(model.named_modules())
    for record in args.modules:
        path, block = record["path"], record["block"]
        if "weight" not in modules.get(path, {}):
            raise ValueError(
                f"The config lists {path} as rotated, but the model has no such layer."
            )
        module = modules[path]
        width = module.weight.shape[-1]
        if type(block) is not int or block < 1 or block & (block - 1) or width % block:
            raise ValueError(f"{path}: block {block} is not a power of two that divides {width}.")
        kind = RotatedTable if isinstance(module, nn.Embedding) else Rotated
        kind.attach(module, block, **{name: mx.ones((width,)) for name in _tensor_names(record)})
    extend(model, _Checkpoint)
    model._manifest = lambda: args.modules  # a plain list would count as a parameter tree
    return model
