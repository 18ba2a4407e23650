"""Refuses an adapter that was trained on weights in another basis, such as the source's.

`fused` rotates the input or the output of every layer. `online` stores every matrix rotated, but
LoRA sees that only where the transform is folded into the attention's values. An adapter from
another basis has the right shapes, so it would load, and do harm.
"""

import hashlib
import json
import os
import re
import traceback
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils
from mlx.utils import tree_flatten

from .layers import extend, extend_with_layers
from .model import CONFIG_KEY
from .stock import Config

_LOW_RANK, ADAPTER_MARK = (".lora_a", ".lora_b", ".m"), re.compile(r"\.trained_on_(\w+)")
# For a record that does not list them: each layer that a format up to 3 may have folded.
_FOLDABLE = "v_proj o_proj qkv_proj c_attn attn.c_proj query_key_value attention.dense"


def weights_id(folder: Path) -> str:
    """A hash of samples of the weight files. It survives their being moved or published."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            for step in range(64):
                file.seek(path.stat().st_size * step // 64)
                digest.update(file.read(256))
    return digest.hexdigest()[:16]


def _changes_rotated(record: Config, names: list[str]) -> bool:
    if record.get("rotation") != "online" or not all(name.endswith(_LOW_RANK) for name in names):
        return record.get("rotation") in ("online", "fused")
    folded = tuple(record.get("folded", _FOLDABLE.split()))
    return any(ADAPTER_MARK.sub("", name).rpartition(".")[0].endswith(folded) for name in names)


def _basis_of_adapter(file: Path | None, names: list[str]) -> str | None:
    """The id of the rotated weights that it was trained on. None for the source's own basis."""
    if mark := next(filter(None, map(ADAPTER_MARK.search, names)), None):
        return mark[1]
    if file is None or not (described := file.with_name("adapter_config.json")).is_file():
        return None
    if "basis" in (settings := json.loads(described.read_bytes())):
        return settings["basis"]
    try:  # the model that `mlx_lm.lora` recorded, if it is at hand
        local = (folder := Path(settings["model"]).expanduser()).is_dir()
        folder = folder if local else mlx_lm.utils.hf_repo_to_path(settings["model"])
        record = json.loads((folder / "config.json").read_bytes())[CONFIG_KEY]
    except (KeyError, TypeError, ValueError, OSError):
        return None
    written = max((x.stat().st_mtime for x in folder.glob("model*.safetensors")), default=0)
    rotated, lora = _changes_rotated(record, names), any(x.endswith(_LOW_RANK) for x in names)
    if (local and written > file.stat().st_mtime) or (rotated and lora and "folded" in record):
        return "that of a model which has since been replaced"
    return weights_id(folder) if rotated else None


class _ChecksAdapters(nn.Module):
    def check_adapter(self, file: Path | None, names: list[str]) -> None:
        record, own, error = self._basis
        own = own if _changes_rotated(record, names) else None
        if _basis_of_adapter(file, names) != own:
            raise error(
                f"{file or 'This adapter'} was trained on weights that are rotated otherwise than "
                "this model's, or nothing shows that it was not. Merge it into its own model with "
                "`mlx_lm.fuse`, or train it on this one. If it was trained on this one, add "
                f'"basis": {json.dumps(own)} to its adapter_config.json, and load it from there.'
            )

    def load_weights(self, file_or_weights: Any, strict: bool = True) -> nn.Module:
        file: Path | None
        if isinstance(file_or_weights, str | os.PathLike):
            file, names = Path(file_or_weights), list(map(str, mx.load(str(file_or_weights))))
        else:  # mlx-lm's `load_adapters` passes on only the tensors. Their folder is its argument.
            frames = (frame for frame, _ in traceback.walk_stack(None))
            calls = (frame for frame in frames if frame.f_code.co_name == "load_adapters")
            folder = next((call.f_locals.get("adapter_path") for call in calls), None)
            file = folder and Path(folder, "adapters.safetensors")
            names = [name for name, _ in file_or_weights]
        if not (file and file.with_name("adapter_config.json").is_file()):
            names = [name for name in names if name.endswith(_LOW_RANK[:2])]
        if names:
            self.check_adapter(file, names)
        return super().load_weights(file_or_weights, strict)


class _MarksAdapters(nn.Module):
    """Gives LoRA on a folded layer one more tensor, whose name is saved with the adapter."""

    def update_modules(self, modules: dict[str, Any], *args: Any, **kwargs: Any) -> nn.Module:
        record, own, _ = self._basis
        for path, new in tree_flatten(modules, is_leaf=nn.Module.is_module):
            if path.endswith(tuple(record["folded"])) and "lora_a" in new:
                new[f"trained_on_{own}"] = {"lora_a": mx.zeros(1)}
        return super().update_modules(modules, *args, **kwargs)


def guarded(model: nn.Module, config: Config, folder: Path, error: type = ValueError) -> nn.Module:
    record = {k: x for k, x in config.get(CONFIG_KEY, {}).items() if k in ("rotation", "folded")}
    basis = record, weights_id(folder) if record else None, error
    for module in extend_with_layers(model, _MarksAdapters) if record.get("folded") else [model]:
        vars(module)["_basis"] = basis  # set as an attribute, it would count as a parameter tree
    extend(model, _ChecksAdapters)
    return model
