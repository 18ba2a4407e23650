"""Keeps what is private to the converting machine out of the files that may be published."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...checkpoint.files import display_name
from ...checkpoint.loading import PathLike
from ...models.settings import Config

_ROOT = r"~[\w-]*/|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\|(?:file|s3a?|gs|gcs|hdfs|az|abfss?|oss|dbfs):/+"
# Inside a longer text, one slash is too little to tell a path from a word such as /think.
_PATH = re.compile(rf"(?:^/|(?<![\w/.<~-])(?:{_ROOT}|/+(?<!://)(?=[^\s/]+/)))[\w.][^\s\"',;)]*")
_NAMES_A_PLACE = re.compile(r"(path|dir|directory|file|folder|root|checkpoint|ckpt)s?$", re.I)
# What these hold is the model's own text, in which anything may look like a path.
_HOLDS_TEXT = re.compile(r"(^|_)(tokens?|template|schema)$|^added_tokens_decoder$|^stop_strings$")
_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")  # transformers has saved these among its keywords


def _is_private(value: object, key: str) -> bool:
    if key.endswith("name_or_path"):
        return True
    if not isinstance(value, str):
        return False
    if _HOLDS_TEXT.search(key):
        return bool(_HUB_TOKEN.fullmatch(value))
    is_relative = _NAMES_A_PLACE.search(key) and re.search(r"[/\\]", value)
    return bool(is_relative or _PATH.search(value) or _HUB_TOKEN.search(value))


def _public(value: Any, key: str) -> Any:
    if _HOLDS_TEXT.search(key):
        return value
    if isinstance(value, dict):
        return without_local_paths(value)
    if isinstance(value, list):
        return [_public(each, key) for each in value if not _is_private(each, key)]
    return value


def without_local_paths(settings: Config) -> Config:
    """Without the entries, at any depth, that say where something lay. No runtime needs them."""
    return {
        key: _public(value, str(key))
        for key, value in settings.items()
        if not _is_private(value, str(key)) and not _is_private(key, "")
    }


def public_text(text: str, known: Iterable[PathLike]) -> str:
    """`text` with only the last name of each path. The `known` ones may have spaces in them."""
    names = {}
    for given in known:
        path = Path(given).expanduser()
        for form in os.fspath(given), str(path), str(path.resolve()):
            if os.sep in form.strip(os.sep):
                names[form] = display_name(given)
    for form in sorted(names, key=len, reverse=True):
        text = text.replace(form, names[form])
    return _PATH.sub(lambda found: re.split(r"[/\\]", found[0].rstrip("/\\"))[-1], text)
