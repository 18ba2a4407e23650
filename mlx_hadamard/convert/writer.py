"""Writes the files of a checkpoint that are not weights, in mlx-lm's layout."""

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
from ..models.config import Config, as_utf8, read_json
from ..models.files import INDEX, side_files
from ..version import __version__
from .job import Job
from .source import Source

MODEL_FILE = "hadamard_model.py"
# These describe the source's packing or code, and would mislead a reader of the output.
_STALE_KEYS = ("quantization", "quantization_config", "auto_map", "_name_or_path")


def _write_json(path: Path, value: Any) -> None:
    text = json.dumps(_encode_tagged_floats(value), indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def _restated(settings: Config, dtype: mx.Dtype) -> Config:
    name = str(dtype).rpartition(".")[2]
    kept = {key: value for key, value in settings.items() if key not in _STALE_KEYS}
    return kept | {key: name for key in ("dtype", "torch_dtype") if key in kept}


def write_config(
    folder: Path,
    job: Job,
    grids: dict[str, Grid],
    inputs: dict[str, Grid],
    manifest: list[dict[str, Any]],
    index: dict[str, Any],
) -> None:
    source, dtype = job.source.checkpoint.config, job.dtype
    config = _restated(source, dtype)
    if "text_config" in config:
        config["text_config"] = _restated(config["text_config"], dtype)
    if grids:
        usual = Counter(grids.values()).most_common(1)[0][0]
        others = {path: asdict(grid) for path, grid in grids.items() if grid != usual}
        config["quantization"] = config["quantization_config"] = asdict(usual) | others
    config[portable.CONFIG_KEY] = {
        "format_version": 2 if inputs or any("hot" in record for record in manifest) else 1,
        "written_by": f"mlx-hadamard {__version__}",
        "base_model_type": source["model_type"],
        "rotation": job.recipe.rotation,
        "modules": manifest,
    }
    if inputs:
        config[portable.CONFIG_KEY]["activations"] = [
            asdict(grid) | {"paths": [path for path in inputs if inputs[path] == grid]}
            for grid in dict.fromkeys(inputs.values())
        ]
    if manifest or inputs:
        config |= {"model_type": portable.MODEL_TYPE, "model_file": MODEL_FILE}
        shutil.copyfile(portable.__file__, folder / MODEL_FILE)
    _write_json(folder / INDEX, index)
    _write_json(folder / "config.json", config)


def _tokenizer_code(folder: Path) -> set[Path]:
    path = folder / "tokenizer_config.json"
    classes = json.dumps(read_json(path).get("auto_map") if path.exists() else None)
    named = (file for file in folder.glob("*.py") if f'"{file.stem}.' in classes)
    return {*named, *folder.glob("tokeniz*.py")}


def copy_side_files(folder: Path, source: Source) -> None:
    """The tokenizer, chat template, generation config and licence."""
    code = _tokenizer_code(source.checkpoint.folder) if source.checkpoint.trust_remote_code else ()
    for path in *side_files(source.checkpoint.folder), *code:
        (folder / path.name).write_bytes(as_utf8(path))
    # transformers picks a tokenizer class by `model_type`, which a rotated checkpoint changes.
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    _write_json(path, settings | {"tokenizer_class": type(source.tokenizer._tokenizer).__name__})
