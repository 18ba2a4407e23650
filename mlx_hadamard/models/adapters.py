"""Loads an adapter, unless it was trained on a model with other rotations, such as the source.

`fused` turns the input or the output of every layer, and `online` the values between two layers of
the attention. An adapter for the unturned layers has the right shapes, and so it loads.
"""

import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import huggingface_hub
import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import load_adapters

from ..errors import InputError, some
from ..portable.layers import extend
from ..portable.model import CONFIG_KEY
from .families import family_of
from .settings import Config, base_config

_SETTINGS, _WEIGHTS = "adapter_config.json", "adapters.safetensors"
_COMPARED = 3  # matrices


def _trained_on(adapter: Path | None) -> str | None:
    """The model that `mlx_lm.lora` recorded."""
    try:
        name = json.loads((adapter / _SETTINGS).read_bytes())["model"] if adapter else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return name if isinstance(name, str) else None


def _folder_of(name: str) -> Path | None:
    if (path := Path(name).expanduser()).is_dir():
        return path
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except ValueError:  # it is no hub name either
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def _holds_weights_of(model: nn.Module, folder: Path, turned: str) -> bool:
    """Names change when a model is moved or published, so this compares some turned matrices."""
    stored: dict[str, mx.array] = {}
    for path in folder.glob("model*.safetensors"):
        stored |= mx.load(str(path))  # type: ignore[arg-type]
    # An adapter has put its layer's own tensors one level down.
    ours = {k.replace(".linear.", "."): x for k, x in tree_flatten(model.parameters())}
    names = [k for k, x in ours.items() if k.endswith(f"{turned}.weight") and x.ndim == 2]
    return bool(names) and all(
        name in stored and mx.array_equal(stored[name], ours[name]) for name in names[:_COMPARED]
    )


def _check(model: nn.Module, adapter: Path | None, turned: str) -> None:
    cause = "This model's weights are rotated, so an adapter fits only if it was trained on it"
    if (name := _trained_on(adapter)) is None:
        warnings.warn(f"{cause}. No {_SETTINGS} says what this one was trained on.", stacklevel=3)
    elif (folder := _folder_of(name)) is None or not _holds_weights_of(model, folder, turned):
        raise InputError(
            f"{cause}, and {adapter} was trained on {name}. Merge it into that model with "
            "`mlx_lm.fuse`, and convert the result. If that is this model under another name, "
            f'set "model" in {_SETTINGS} to its folder.'
        )


class _ChecksAdapters(nn.Module):
    """Mixin for a whole model. `_turned()` gives the ends of the paths of its turned layers."""

    def load_weights(self, file_or_weights: Any, strict: bool = True) -> nn.Module:
        if isinstance(file_or_weights, str | os.PathLike):
            adapter: Path | None = Path(file_or_weights).parent
            names = list(map(str, mx.load(str(file_or_weights))))
        else:
            # mlx-lm's `load_adapters` passes on only the tensors. Their folder is its argument.
            given = sys._getframe(1).f_locals.get("adapter_path")
            adapter = given if isinstance(given, Path) else None
            names = [name for name, _ in file_or_weights]
        described = adapter is not None and (adapter / _SETTINGS).is_file()
        changed = [name for name in names if described or name.endswith((".lora_a", ".lora_b"))]
        turned = self._turned()
        if any(name.rpartition(".")[0].endswith(turned) for name in changed):
            _check(self, adapter, turned[-1])
        return super().load_weights(file_or_weights, strict)


def guard_adapters(model: nn.Module, config: Config) -> None:
    rotation, family = config.get(CONFIG_KEY, {}).get("rotation"), family_of(base_config(config))
    if rotation == "fused":
        turned: tuple[str, ...] = ("",)
    elif rotation == "online" and family is not None and family.plain:
        attention = family.attention
        turned = tuple(f".{attention.module}.{x}" for x in (attention.inputs[-1], attention.output))
    else:
        return
    extend(model, _ChecksAdapters)
    model._turned = lambda: turned  # a plain tuple would count as a parameter tree


def adapter_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    if missing := [name for name in (_SETTINGS, _WEIGHTS) if not (folder / name).is_file()]:
        raise InputError(
            f"{folder} has no {' and no '.join(missing)}. Give the folder that `mlx_lm.lora` "
            "wrote. An adapter in PEFT's format must be merged into the source before converting."
        )
    return folder


def apply_adapter(model: nn.Module, folder: Path) -> None:
    try:
        load_adapters(model, folder)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise InputError(f"The adapter in {folder} does not load: {cause}") from None
    # mlx-lm leaves a layer as it was initialized if the file has nothing for it.
    stored = set(map(str, mx.load(str(folder / _WEIGHTS))))
    names = {name for name, _ in tree_flatten(model.parameters())}
    lacking = {name for name in names - stored if name.endswith((".lora_a", ".lora_b"))}
    if lacking or not stored:
        raise InputError(
            f"{folder / _WEIGHTS} lacks {some(lacking) or 'tensors'}. It must come from the same "
            f"training as {_SETTINGS}."
        )
    model.eval()  # new layers start in training mode, with their dropout on
    mx.eval(model.parameters())
