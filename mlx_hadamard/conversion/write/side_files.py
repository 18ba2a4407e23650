"""Copies the files that travel with the weights."""

import json
from pathlib import Path

import mlx_lm.utils

from ...checkpoint.config import read_json
from ...checkpoint.files import PROCESSOR_FILES, copy_as_utf8, side_files
from ..source.opening import Source
from .config import write_json


def _tokenizer_code(folder: Path) -> set[Path]:
    path = folder / "tokenizer_config.json"
    classes = json.dumps(read_json(path).get("auto_map") if path.exists() else None)
    named = (file for file in folder.glob("*.py") if f'"{file.stem}.' in classes)
    return {*named, *folder.glob("tokeniz*.py")}


def _vocabulary_files(source: Source) -> list[Path]:
    """What the tokenizer's class says that it reads, which may have any name."""
    names = source.tokenizer.vocab_files_names.values()
    return [x for x in source.checkpoint.folder.iterdir() if x.name in names and x.is_file()]


def _chosen_by_model_type(source: Source) -> dict[str, str]:
    """transformers and mlx-lm pick these by `model_type`, which a rotated checkpoint changes."""
    tokenizer = source.tokenizer
    chosen = {"tokenizer_class": type(tokenizer._tokenizer).__name__}
    defaults = mlx_lm.utils._tokenizer_defaults(source.checkpoint.folder) or {}
    used = {"tool_parser_type": True, "chat_template_type": tokenizer._chat_template is not None}
    for key in filter(used.get, defaults):
        chosen[key] = tokenizer.init_kwargs.get(key, defaults[key])
    return chosen


def copy_side_files(folder: Path, source: Source) -> None:
    """The tokenizer, chat templates, generation config and licence, and a tower's processor."""
    origin = source.checkpoint.folder
    code = _tokenizer_code(origin) if source.checkpoint.trust_remote_code else ()
    processors = filter(Path.is_file, map(origin.joinpath, PROCESSOR_FILES))
    wanted = {*side_files(origin), *_vocabulary_files(source), *code}
    for path in wanted.union(processors if source.extras.towers else ()):
        copy_as_utf8(path, folder / path.relative_to(origin))
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    write_json(path, settings | _chosen_by_model_type(source))
