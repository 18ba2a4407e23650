"""Hadamard-rotated layers for any mlx-lm architecture. Written by mlx-hadamard (MIT licence).

A linear layer `y = W x` is stored as `y = (W T⁻¹) (T x)`, where

    T x = blockwise_hadamard(float32(x) * signs * input_scales)

An embedding stores its rows as `W T⁻¹` too, and multiplies each looked-up row by `T`,
so a table that is tied to the output head stays one tensor. An embedding or a head may be
centred: then `W` is stored without its mean row, which is added back in full precision. It may
also have hot rows: for the most frequent tokens, a second packed matrix holds what rounding lost.

A layer may round T x to 4 or 8 bits. Here that is simulated in floating point.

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
FORMAT_VERSION = 2  # a checkpoint without hot rows or rounded activations is written as 1
HOT_BITS, HOT_TENSORS = 4, ("hot_rows", "hot_codes", "hot_steps", "hot_lows")
_SHARED_TENSORS = ("signs", "input_scales")
TRANSFORM_TENSORS = (*_SHARED_TENSORS, "row_mean", *HOT_TENSORS)
_ACTIVATION_GRIDS = [(bits, size, "affine") for bits in (4, 8) for size in (32, 64)]
_ACTIVATION_GRIDS += [(4, 16, "nvfp4"), (8, 32, "mxfp8")]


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


def activation_steps(bits: int) -> tuple[float, float]:
    """The largest level of a rounded activation, and the steps from zero to its group's peak."""
    return (7.0, 7.35) if bits == 4 else (127.0, 127.0)


def round_activations(x: mx.array, bits: int, group_size: int, mode: str) -> mx.array:
    """Round each group to whole multiples of its own step, or to one of MLX's float formats."""
    if x.size == 0:
        return x
    if mode != "affine":
        codes, scales, *_ = mx.quantize(x.reshape(-1, x.shape[-1]), mode=mode)
        return mx.dequantize(codes, scales, mode=mode, dtype=x.dtype).reshape(x.shape)
    largest, steps = activation_steps(bits)
    groups = mx.unflatten(x.astype(mx.float32), -1, (-1, group_size))
    step = mx.maximum(mx.abs(groups).max(axis=-1, keepdims=True), 1e-30) / steps
    rounded = mx.clip(mx.round(groups / step), -largest, largest) * step
    return (groups + mx.stop_gradient(rounded - groups)).flatten(-2).astype(x.dtype)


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


def hot_group_size(layer: nn.Module) -> int:
    return len(layer.signs) // layer.hot_steps.shape[1]


def _with_hot_products(layer: nn.Module, rotated: mx.array, y: mx.array) -> mx.array:
    if "hot_rows" not in layer:
        return y
    packed = layer.hot_codes, layer.hot_steps, layer.hot_lows
    extra = mx.quantized_matmul(rotated, *packed, True, hot_group_size(layer), HOT_BITS)
    return y.at[..., layer.hot_rows].add(extra.astype(y.dtype))


def with_hot_rows(layer: nn.Module, tokens: mx.array, rows: mx.array) -> mx.array:
    """The `rows` of `tokens`, still rotated, plus what the hot ones among them lost."""
    if "hot_rows" not in layer:
        return rows
    slots = (tokens[..., None] >= layer.hot_rows[1:]).sum(axis=-1)  # they are in rising order
    codes, steps, lows = layer.hot_codes[slots], layer.hot_steps[slots], layer.hot_lows[slots]
    extra = mx.dequantize(codes, steps, lows, hot_group_size(layer), HOT_BITS).astype(rows.dtype)
    return mx.where((layer.hot_rows[slots] == tokens)[..., None], rows + extra, rows)


def _blank_tensors(record: dict[str, Any], width: int) -> dict[str, mx.array]:
    names = (*_SHARED_TENSORS, "row_mean") if record.get("centred") else _SHARED_TENSORS
    tensors = {name: mx.ones((width,)) for name in names}
    if hot := record.get("hot"):
        packed = mx.quantize(mx.ones((hot["rows"], width)), hot["group_size"], HOT_BITS)
        tensors |= dict(zip(HOT_TENSORS, (mx.arange(hot["rows"]), *packed), strict=True))
    return tensors


class RoundsInput(nn.Module):
    """Mixin for a linear or expert layer whose input is rounded. `Rotated` goes on top of it."""

    rounding: "functools.partial[mx.array]"

    @classmethod
    def attach(cls, module: nn.Module, bits: int, group_size: int, mode: str) -> None:
        extend(module, cls)
        settings: dict[str, Any] = {"bits": bits, "group_size": group_size, "mode": mode}
        module.rounding = functools.partial(round_activations, **settings)

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        return super().__call__(self.rounding(x), *args, **kwargs)

    def to_quantized(self, *args: Any, **kwargs: Any) -> nn.Module:
        module = super().to_quantized(*args, **kwargs)
        RoundsInput.attach(module, **self.rounding.keywords)
        return module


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
        return self._product(super().__call__, x, *args, **kwargs)

    def _product(self, plain: Any, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        rotated = self._rotate(x)
        y = _with_hot_products(self, rotated, plain(rotated, *args, **kwargs))
        return with_mean_product(self, x, y)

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
        rows = self._rotate(with_hot_rows(self, x, super(Rotated, self).__call__(x)), True)
        return (rows + self.row_mean).astype(rows.dtype) if "row_mean" in self else rows

    def as_linear(self, x: mx.array) -> mx.array:
        return self._product(super().as_linear, x)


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
        if isinstance(base, RoundsInput):
            RoundsInput.attach(fused, **base.rounding.keywords)
        self.lora_a = trained
        return base._rotated_like_self(fused)


class _Checkpoint(nn.Module):
    """Mixin for the whole model: hands each rotated module its transform when weights load."""

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        transforms = {}
        for record in self._manifest():
            path = record["path"]
            for name in _blank_tensors(record, 128):
                stored = f"{record.get('shares', path) if name in _SHARED_TENSORS else path}.{name}"
                if stored not in weights:
                    raise ValueError(f"The checkpoint lacks the tensor {stored}.")
                transforms[f"{path}.{name}"] = weights[stored]
            if (rows := transforms.get(f"{path}.hot_rows")) is not None:
                listed: Any = rows.flatten().tolist()
                bounded = [-1, *listed, len(weights[f"{path}.weight"])]
                if not mx.issubdtype(rows.dtype, mx.integer) or bounded != sorted(set(bounded)):
                    raise ValueError(f"{path}.hot_rows must hold rising indices of its rows.")
        rest = {key: value for key, value in weights.items() if key not in transforms}
        base_sanitize = getattr(super(), "sanitize", dict)
        return base_sanitize(rest) | transforms


class ModelArgs:
    """The config of the architecture underneath, and the list of rotated modules."""

    def __init__(self, config: dict[str, Any]) -> None:
        recipe = config[CONFIG_KEY]
        version = recipe["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"The checkpoint has format version {version}, and this reader knows "
                f"1 to {FORMAT_VERSION}. Upgrade mlx-hadamard."
            )
        self.modules, self.activations = recipe["modules"], recipe.get("activations", [])
        self.base_config = config | {"model_type": recipe["base_model_type"]}

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "ModelArgs":
        return cls(config)


def Model(args: ModelArgs) -> nn.Module:
    """mlx-lm's own model for the architecture, with the listed modules rotated."""
    model_class, args_class = _get_classes(args.base_config)
    model = model_class(args_class.from_dict(args.base_config))
    modules = dict(model.named_modules())

    def layer(path: str) -> tuple[nn.Module, int]:
        if "weight" not in modules.get(path, {}):
            raise ValueError(f"The config lists {path}, but the model has no such layer.")
        return modules[path], modules[path].weight.shape[-1]

    for record in args.activations:
        grid = record["bits"], record["group_size"], record["mode"]
        for path in record["paths"]:
            module, width = layer(path)
            if grid not in _ACTIVATION_GRIDS or width % grid[1]:
                raise ValueError(f"{path}: activations of width {width} cannot round on {grid}.")
            RoundsInput.attach(module, *grid)
    for record in args.modules:
        path, block = record["path"], record["block"]
        module, width = layer(path)
        if type(block) is not int or block < 1 or block & (block - 1) or width % block:
            raise ValueError(f"{path}: block {block} is not a power of two that divides {width}.")
        kind = RotatedTable if isinstance(module, nn.Embedding) else Rotated
        kind.attach(module, block, **_blank_tensors(record, width))
    extend(model, _Checkpoint)
    model._manifest = lambda: args.modules  # a plain list would count as a parameter tree
    return model
