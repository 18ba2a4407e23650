"""Writes a checkpoint's files, in mlx-lm's layout."""

import json
import shutil
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.utils import _encode_tagged_floats

from .. import portable
from ..kernels import Grid
from ..models.building import Weights
from ..models.config import Config, read_json
from ..models.files import INDEX, SIDE_FILES
from ..version import __version__
from .recipe import Recipe
from .source import Source

MODEL_FILE = "hadamard_model.py"
_SHARD_BYTES = 1 << 30
# These describe the source's packing or code, and would mislead a reader of the output.
_STALE_KEYS = ("quantization", "quantization_config", "auto_map", "_name_or_path")


def _write_json(path: Path, value: Any) -> None:
    text = json.dumps(_encode_tagged_floats(value), indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


class ShardWriter:
    """Takes tensors as they are made, and holds at most a shard of them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: Weights = {}
        self._shards: list[tuple[Path, list[str]]] = []
        self._tensor_bytes = 0

    def add(self, tensors: Weights) -> None:
        self._pending |= tensors
        self._tensor_bytes += sum(tensor.nbytes for tensor in tensors.values())
        if sum(tensor.nbytes for tensor in self._pending.values()) >= _SHARD_BYTES:
            self._flush()

    def _flush(self) -> None:
        path = self._folder / f"part-{len(self._shards)}.safetensors"
        try:
            mx.save_safetensors(str(path), dict(sorted(self._pending.items())), {"format": "mlx"})
        except RuntimeError as error:
            raise OSError(f"Could not write {path}. Is the disk full? ({error})") from None
        self._shards.append((path, list(self._pending)))
        self._pending = {}

    def close(self, parameters: int) -> int:
        """Name the shards, write their index, and return their size in bytes."""
        if self._pending:
            self._flush()
        count, size, weight_map = len(self._shards), 0, {}
        for number, (path, names) in enumerate(self._shards, 1):
            name = f"model-{number:05}-of-{count:05}" if count > 1 else "model"
            shard = path.rename(path.with_stem(name))
            size += shard.stat().st_size
            weight_map |= dict.fromkeys(names, shard.name)
        metadata = {"total_size": self._tensor_bytes, "total_parameters": parameters}
        index = {"metadata": metadata, "weight_map": dict(sorted(weight_map.items()))}
        _write_json(self._folder / INDEX, index)
        return size


def _restated(settings: Config, dtype: mx.Dtype) -> Config:
    name = str(dtype).rpartition(".")[2]
    kept = {key: value for key, value in settings.items() if key not in _STALE_KEYS}
    return kept | {key: name for key in ("dtype", "torch_dtype") if key in kept}


def write_config(
    folder: Path,
    source: Config,
    recipe: Recipe,
    dtype: mx.Dtype,
    grids: dict[str, Grid],
    manifest: list[dict[str, Any]],
) -> None:
    config = _restated(source, dtype)
    if "text_config" in config:
        config["text_config"] = _restated(config["text_config"], dtype)
    if grids:
        usual = Counter(grids.values()).most_common(1)[0][0]
        others = {path: asdict(grid) for path, grid in grids.items() if grid != usual}
        config["quantization"] = config["quantization_config"] = asdict(usual) | others
    config[portable.CONFIG_KEY] = {
        "format_version": portable.FORMAT_VERSION,
        "written_by": f"mlx-hadamard {__version__}",
        "base_model_type": source["model_type"],
        "rotation": recipe.rotation,
        "modules": manifest,
    }
    if manifest:
        config |= {"model_type": portable.MODEL_TYPE, "model_file": MODEL_FILE}
        shutil.copyfile(portable.__file__, folder / MODEL_FILE)
    _write_json(folder / "config.json", config)


def copy_side_files(folder: Path, source: Source) -> None:
    """The tokenizer, chat template, generation config and licence."""
    for pattern in SIDE_FILES:
        for path in filter(Path.is_file, source.checkpoint.folder.glob(pattern)):
            shutil.copyfile(path, folder / path.name)
    # transformers picks a tokenizer class by `model_type`, which a rotated checkpoint changes.
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    _write_json(path, settings | {"tokenizer_class": type(source.tokenizer._tokenizer).__name__})
