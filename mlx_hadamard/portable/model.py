"""What a model file exports: `Model`, with `ModelArgs` for mlx-lm and `ModelConfig` for mlx-vlm."""

import importlib
import warnings
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .corrections import corrected_model
from .in_mlx_vlm import HidesLayers, vision_model
from .layers import (
    HOT_BITS,
    HOT_TENSORS,
    SHARED_TENSORS,
    KeepsTransforms,
    Rotated,
    RotatedEmbedding,
    RoundsInput,
    extend,
)
from .trellis_layers import TrellisCoded, read_layout, unpack_to_8_bits
from .unwrapping import FLAT_WRAPPERS, unwrapped_config, unwrapped_weights

MODEL_TYPE = "mlx_hadamard"
CONFIG_KEY = "hadamard"
FORMAT_VERSION = 3  # a checkpoint is written as the lowest version that can hold it
_ACTIVATION_SCHEMES = [(bits, size, "affine") for bits in (4, 8) for size in (32, 64)]
_ACTIVATION_SCHEMES += [(4, 16, "nvfp4"), (8, 32, "mxfp8")]


def _blank_tensors(record: dict[str, Any], width: int) -> dict[str, mx.array]:
    names = (*SHARED_TENSORS, "row_mean") if record.get("centred") else SHARED_TENSORS
    tensors = {name: mx.ones((width,), mx.int8 if name == "signs" else None) for name in names}
    if hot := record.get("hot"):
        packed = mx.quantize(mx.ones((hot["rows"], width)), hot["group_size"], HOT_BITS)
        tensors |= dict(zip(HOT_TENSORS, (mx.arange(hot["rows"]), *packed), strict=True))
    return tensors


class _Checkpoint(nn.Module):
    """Mixin for the whole model: hands each rotated module its transform when weights load."""

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        transforms = {}
        for record in self._manifest():
            path = record["path"]
            for name in _blank_tensors(record, 128):
                stored = f"{record.get('shares', path) if name in SHARED_TENSORS else path}.{name}"
                if stored not in weights:
                    raise ValueError(f"The checkpoint lacks the tensor {stored}.")
                transforms[f"{path}.{name}"] = weights[stored]
            if (rows := transforms.get(f"{path}.hot_rows")) is not None:
                listed: Any = rows.flatten().tolist()
                bounded = [-1, *listed, len(weights[f"{path}.weight"])]
                if not mx.issubdtype(rows.dtype, mx.integer) or bounded != sorted(set(bounded)):
                    raise ValueError(f"{path}.hot_rows must hold rising indices of its rows.")
        for path, layer in self.named_modules():
            if isinstance(layer, TrellisCoded):
                transforms |= layer.checked_tensors(path, weights)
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
        self.trellis, self.config = recipe.get("trellis", []), config
        self.base_config = config | {"model_type": recipe["base_model_type"]}

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "ModelArgs":
        return cls(config)


class ModelConfig(ModelArgs):
    """The same, when it is mlx-vlm that asks."""


def _with_rotations(model: nn.Module, args: ModelArgs) -> nn.Module:
    modules = dict(model.named_modules())

    def layer(path: str) -> tuple[nn.Module, int]:
        if "weight" not in modules.get(path, {}):
            raise ValueError(f"The config lists {path}, but the model has no such layer.")
        return modules[path], modules[path].weight.shape[-1]

    for record in args.trellis:
        module, _ = layer(record["path"])
        TrellisCoded.attach(module, read_layout(record, module))
    for record in args.activations:
        scheme = record["bits"], record["group_size"], record["mode"]
        for path in record["paths"]:
            module, width = layer(path)
            if scheme not in _ACTIVATION_SCHEMES or width % scheme[1]:
                raise ValueError(f"{path}: activations of width {width} cannot round on {scheme}.")
            RoundsInput.attach(module, *scheme)
    for record in args.modules:
        path, block = record["path"], record["block"]
        module, width = layer(path)
        if type(block) is not int or block < 1 or block & (block - 1) or width % block:
            raise ValueError(f"{path}: block {block} is not a power of two that divides {width}.")
        kind = RotatedEmbedding if isinstance(module, nn.Embedding) else Rotated
        kind.attach(module, block, **_blank_tensors(record, width))
    extend(model, _Checkpoint)
    model._manifest = lambda: args.modules  # a plain list would count as a parameter tree
    return model


def rotated_model(args: ModelArgs) -> nn.Module:
    """mlx-lm's own model for the architecture, corrected, with the listed modules rotated."""
    model = corrected_model(args.base_config)[0]
    KeepsTransforms.attach(model)
    return _with_rotations(model, args)


class _Unpacking(nn.Module):
    """Mixin for a trellis model that has no kernels to run on."""

    def load_weights(self, *args: Any, **kwargs: Any) -> nn.Module:
        super().load_weights(*args, **kwargs)
        unpack_to_8_bits(self)
        return self


class _Unwrapping(nn.Module):
    """Mixin for a language model whose checkpoint is of a wrapper that mlx-lm lacks."""

    def sanitize(self, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        return super().sanitize(unwrapped_weights(weights))


def _on_kernels(name: str) -> Any:
    """mlx-hadamard's function of that name for running trellis codes, if it is installed."""
    try:
        return getattr(importlib.import_module("mlx_hadamard._in_mlx_lm"), name)
    except (ImportError, AttributeError):
        warnings.warn(
            "mlx-hadamard is not installed, so this model is unpacked into 8-bit weights, which "
            "take two to four times the memory of its files. Install it to keep them packed.",
            stacklevel=1,
        )
        return None


def _for_mlx_lm(args: ModelArgs) -> nn.Module:
    if args.trellis and (accelerated := _on_kernels("model")):
        return accelerated(args.config)
    model = rotated_model(args)
    if args.trellis:
        extend(model, _Unpacking)
    return model


def _for_mlx_vlm(args: ModelArgs) -> nn.Module:
    if not args.config.get("vision_config"):
        raise ValueError("This checkpoint has no vision tower. Load it with mlx-lm.")
    model = vision_model(args.config, args.base_config["model_type"])
    if args.trellis and (tuned := _on_kernels("tune_when_loaded")):
        tuned(model)
    elif args.trellis:
        extend(model, _Unpacking)
    extend(_with_rotations(model, args), HidesLayers)
    return model


def Model(args: ModelArgs) -> nn.Module:
    """What both call. Trellis codes run on mlx-hadamard's kernels if it is installed."""
    if isinstance(args, ModelConfig):
        return _for_mlx_vlm(args)
    if args.base_config["model_type"] not in FLAT_WRAPPERS:
        return _for_mlx_lm(args)
    model = _for_mlx_lm(ModelArgs(unwrapped_config(args.config)))
    extend(model, _Unwrapping)
    return model
