"""Copies the files that travel with the weights."""

import json
from pathlib import Path

from ...checkpoint.config import as_utf8, read_json
from ...checkpoint.files import side_files
from ..source.opening import Source
from .config import write_json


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
    write_json(path, settings | {"tokenizer_class": type(source.tokenizer._tokenizer).__name__})
