"""Hadamard-rotated layers for any mlx-lm architecture.

A linear layer `y = W x` is stored as `y = (W T⁻¹) (T x)`, where

    T x = blockwise_hadamard(float32(x) * signs * input_scales)

An embedding stores its rows as `W T⁻¹` too, and multiplies each looked-up row by `T`,
so an embedding that is tied to the output head stays one tensor. An embedding or a head may be
centred: then `W` is stored without its mean row, which is added back in full precision. It may
also have hot rows: for the most frequent tokens, a second packed matrix holds what rounding lost.

A layer may round T x to 4 or 8 bits. Here that is simulated in floating point.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from .transform import rotate, round_activations, scaled

HOT_BITS, HOT_TENSORS = 4, ("hot_rows", "hot_codes", "hot_steps", "hot_lows")
SHARED_TENSORS = ("signs", "input_scales")
TRANSFORM_TENSORS = (*SHARED_TENSORS, "row_mean", *HOT_TENSORS)


@functools.cache
def combined(mixin: type, base: type) -> type:
    return type(mixin.__name__ + base.__name__, (mixin, base), {})


def extend(module: nn.Module, mixin: type) -> None:
    """Give `module` the methods of `mixin`. Its parameters and `isinstance` answers stay."""
    if not isinstance(module, mixin):
        module.__class__ = combined(mixin, type(module))  # type: ignore[arg-type]


def with_mean_product(mean: mx.array | None, x: mx.array, y: mx.array) -> mx.array:
    """`y`, plus what the mean row of a centred layer adds to every output."""
    return y if mean is None else y + (x * mean).sum(axis=-1, keepdims=True).astype(y.dtype)


def hot_group_size(layer: nn.Module) -> int:
    return len(layer.signs) // layer.hot_steps.shape[1]


def _with_hot_products(layer: nn.Module, rotated: mx.array, y: mx.array) -> mx.array:
    if "hot_rows" not in layer:
        return y
    packed = layer.hot_codes, layer.hot_steps, layer.hot_lows
    if layer.hot_steps.shape[1] == 1:  # on Hopper, MLX's product is wrong for rows of one group
        extra = rotated @ mx.dequantize(*packed, hot_group_size(layer), HOT_BITS).T
    else:
        extra = mx.quantized_matmul(rotated, *packed, True, hot_group_size(layer), HOT_BITS)
    return y.at[..., layer.hot_rows].add(extra.astype(y.dtype))


def with_hot_rows(
    rows: mx.array, tokens: mx.array, hot: mx.array, lost: Callable[[mx.array], mx.array]
) -> mx.array:
    """The `rows` of `tokens`, still rotated, plus what the `hot` ones `lost`, by their place."""
    slots = (tokens[..., None] >= hot[1:]).sum(axis=-1)  # they are in rising order
    return mx.where((hot[slots] == tokens)[..., None], rows + lost(slots).astype(rows.dtype), rows)


def _lost(layer: nn.Module, slots: mx.array) -> mx.array:
    codes, steps, lows = layer.hot_codes[slots], layer.hot_steps[slots], layer.hot_lows[slots]
    return mx.dequantize(codes, steps, lows, hot_group_size(layer), HOT_BITS)


def dressed(new: nn.Module, old: nn.Module) -> nn.Module:
    """`new`, which takes the place of `old`, with whatever `old` does to its input."""
    for kind in reversed(type(old).__mro__):
        if "dress" in vars(kind):
            vars(kind)["dress"](old, new)
    return new


def lora_class(layer: nn.Module) -> Any:
    name = "LoRASwitchLinear" if layer.weight.ndim == 3 else "LoRALinear"
    return getattr(importlib.import_module("mlx_lm.tuner.lora"), name)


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

    def dress(self, other: nn.Module) -> None:
        RoundsInput.attach(other, **self.rounding.keywords)

    def to_quantized(self, *args: Any, **kwargs: Any) -> nn.Module:
        return dressed(super().to_quantized(*args, **kwargs), self)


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
        return scaled(self.input_scales, self.signs)

    def _rotate(self, x: mx.array, transposed: bool = False) -> mx.array:
        return rotate(x, self.multiplier, self.block, transposed)

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        return self._product(super().__call__, x, *args, **kwargs)

    def _product(self, plain: Any, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        rotated = self._rotate(x)
        y = _with_hot_products(self, rotated, plain(rotated, *args, **kwargs))
        return with_mean_product(self.get("row_mean"), x, y)

    def dress(self, other: nn.Module) -> None:
        kind = RotatedEmbedding if isinstance(self, RotatedEmbedding) else Rotated
        kind.attach(other, self.block, **{k: self[k] for k in TRANSFORM_TENSORS if k in self})

    def to_quantized(self, *args: Any, **kwargs: Any) -> nn.Module:
        return dressed(super().to_quantized(*args, **kwargs), self)

    def to_lora(self, **settings: Any) -> nn.Module:
        if isinstance(self, RotatedEmbedding):
            raise ValueError("LoRA cannot adapt a rotated embedding. Leave it out of `keys`.")
        if hasattr(super(), "to_lora"):  # a format that mlx-lm's adapters cannot measure
            return super().to_lora(**settings)
        adapter = lora_class(self).from_base(self, **settings)
        extend(adapter, _RotatedAdapter)
        return adapter


class RotatedEmbedding(Rotated):
    """Mixin for an embedding, plain or quantized, whose rows are stored rotated."""

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        rows = super(Rotated, self).__call__(x)
        if "hot_rows" in self:
            rows = with_hot_rows(rows, x, self.hot_rows, functools.partial(_lost, self))
        rows = self._rotate(rows, True)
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
        fused, self.lora_a = super().fuse(dequantize), trained
        return dressed(fused, base)


def _is_unpacked(new: nn.Module, old: nn.Module) -> bool:
    """Whether `new` holds just the weights of the packed layer `old`."""
    if "scales" not in old or "scales" in new or "weight" not in new:
        return False
    packed = old.weight, old.scales, old.get("biases"), old.group_size, old.bits, old.mode
    return bool(mx.array_equal(new.weight, mx.dequantize(*packed)))


class _KeepsTransforms(nn.Module):
    """Mixin for a model and its decoder layers. mlx-lm's tools swap layers, and know of no T."""

    def update_modules(self, modules: dict[str, Any], *args: Any, **kwargs: Any) -> nn.Module:
        current = dict(self.named_modules())
        for path, new in tree_flatten(modules, is_leaf=nn.Module.is_module):
            if not isinstance(old := current.get(path), Rotated) or isinstance(new, Rotated):
                continue
            if "lora_a" in new and "m" in new:
                raise ValueError(
                    f"DoRA cannot adapt {path}, whose weights are stored rotated. Use LoRA, or a "
                    "model that was converted with --rotation fused or none."
                )
            if _is_unpacked(new, old):
                dressed(new, old)
        return super().update_modules(modules, *args, **kwargs)


def extend_with_layers(model: nn.Module, mixin: type) -> list[nn.Module]:
    """The model and its decoder layers, which are what mlx-lm's tools swap layers in."""
    modules = [module for module in (model, *model.layers) if isinstance(module, nn.Module)]
    for module in modules:
        extend(module, mixin)
    return modules


def keep_transforms(model: nn.Module, config: dict[str, Any]) -> None:
    extend_with_layers(model, _KeepsTransforms)
