"""Copies the files that travel with the weights."""

import json
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

from ... import compat
from ...checkpoint.config import as_utf8, read_json
from ...checkpoint.files import GENERATION_CONFIG, PROCESSOR_FILES, is_side_file
from ...models.settings import Config
from ..publish.privacy import without_local_paths
from ..source.opening import Source
from .config import write_json

_TOKENIZER_CONFIG = "tokenizer_config.json"
# The other JSON files hold tokens, which may look like anything.
_SETTINGS = (_TOKENIZER_CONFIG, GENERATION_CONFIG, *PROCESSOR_FILES)


def _tokenizer_code(files: dict[str, Path]) -> set[str]:
    """The modules that the tokenizer's config names, and those that they import."""
    settings = read_json(files[_TOKENIZER_CONFIG]) if _TOKENIZER_CONFIG in files else {}
    classes = json.dumps(settings.get("auto_map"))
    named = {x for x in files if x.endswith(".py") and f'"{x.removesuffix("py")}' in classes}
    return named | {Path(x).name for name in named for x in get_relative_import_files(files[name])}


def side_files(source: Source) -> dict[str, Path]:
    """The tokenizer, chat templates, generation config and licence, and a tower's processor."""
    files = source.checkpoint.files()
    wanted = set(source.tokenizer.vocab_files_names.values())  # which may have any name
    if source.checkpoint.trust_remote_code:
        wanted |= _tokenizer_code(files)
    if source.components.towers:
        wanted.update(PROCESSOR_FILES)
    return {name: path for name, path in files.items() if name in wanted or is_side_file(name)}


def _chosen_by_model_type(source: Source) -> dict[str, str]:
    """transformers and mlx-lm pick these by `model_type`, which a rotated checkpoint changes."""
    tokenizer = source.tokenizer
    chosen = {"tokenizer_class": type(compat.inner_tokenizer(tokenizer)).__name__}
    defaults = compat.tokenizer_defaults(source.checkpoint.folder) or {}
    used = {
        "tool_parser_type": True,
        "chat_template_type": compat.chat_template_function(tokenizer) is not None,
    }
    for key in filter(used.get, defaults):
        chosen[key] = tokenizer.init_kwargs.get(key, defaults[key])
    return chosen


def _stop_tokens(source: Source) -> dict[str, list[int]]:
    """For a model that states none, mlx-lm may have some for its `model_type`."""
    stops = source.tokenizer.eos_token_ids
    stated = source.checkpoint.config.get("eos_token_id") is not None
    if stated or stops <= {source.tokenizer.eos_token_id}:
        return {}
    return {"eos_token_id": sorted(stops)}


def check_side_files(source: Source) -> None:
    """Refuse before the work a config that only copying would read, such as a processor's."""
    for name, path in side_files(source).items():
        if name in _SETTINGS:
            read_json(path)


def copy_side_files(folder: Path, source: Source) -> None:
    for name, path in side_files(source).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(as_utf8(path))
    added: dict[str, Config] = {
        _TOKENIZER_CONFIG: _chosen_by_model_type(source),
        GENERATION_CONFIG: _stop_tokens(source),
    }
    for name in _SETTINGS:
        stated = read_json(folder / name) if (folder / name).exists() else {}
        if (settings := without_local_paths(stated) | added.get(name, {})) != stated:
            write_json(folder / name, settings)
