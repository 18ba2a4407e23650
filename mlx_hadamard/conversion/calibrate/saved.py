"""`--save-calibration`: the windows of calibration text, as JSON lines.

A model samples tokens that its tokenizer would not choose for the same text. So each record holds
a window's tokens, beside its text for people and other tools.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import InputError
from ...text.files import is_packed, read_chunks
from ...text.json_records import json_records
from ...text.records import check_unicode
from ..source.opening import Source

_OPENING = re.compile(r'\s*\[?\s*\{\s*"held_out"\s*:')


class Saved(NamedTuple):
    texts: list[str]
    windows: np.ndarray | None  # None if the tokens do not spell the texts in this model
    held_out: int  # so many of the first windows


def is_saved(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() == ".parquet":
        return False
    try:
        return bool(_OPENING.match(next(read_chunks(path), "")))
    except InputError:
        return False


def check_destination(path: Path, outputs: list[Path]) -> None:
    if any(path.resolve().is_relative_to(output.resolve()) for output in outputs):
        raise InputError(f"The output appears only when it is whole, so save {path} outside it.")
    if is_packed(path) or path.suffix.lower() == ".parquet":
        raise InputError(f"The calibration is saved as plain JSON lines, so name no {path.suffix}.")
    if path.exists() and not is_saved(path):
        raise InputError(f"{path} exists, and is not a saved calibration. Choose another name.")


def _spelled(source: Source, tokens: list[int]) -> str:
    return source.tokenizer.decode(tokens)


def save(path: Path, windows: list[list[int]], held: int, source: Source, overwrite: bool) -> None:
    records = (
        {"held_out": index < held, "text": _spelled(source, tokens), "tokens": tokens}
        for index, tokens in enumerate(windows)
    )
    data = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    if path.exists() and path.read_bytes() == data:  # an interrupted run wrote it
        return
    if path.exists() and not overwrite:
        raise InputError(f"{path} holds another calibration. Rename it, or pass --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.partial")
    unfinished.write_bytes(data)
    unfinished.replace(path)


def _spells_its_text(record: dict[str, Any], source: Source) -> bool:
    tokens = record.get("tokens")
    return (
        isinstance(tokens, list)
        and len(tokens) > 1
        and all(type(token) is int and 0 <= token < source.layout.vocabulary for token in tokens)
        and _spelled(source, tokens) == record["text"]
    )


def read(path: Path, source: Source) -> Saved:
    records = []
    for where, record in json_records(path):
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            raise InputError(f'{path}, {where}, needs a "text" string.')
        check_unicode(record["text"], f"{path}, {where},")
        records.append(record)
    records.sort(key=lambda record: not record.get("held_out"))
    held = sum(bool(record.get("held_out")) for record in records)
    usable = (
        0 < held < len(records)
        and all(_spells_its_text(record, source) for record in records)
        and len({len(record["tokens"]) for record in records}) == 1
    )
    windows = np.array([record["tokens"] for record in records], np.int32) if usable else None
    return Saved([record["text"] for record in records], windows, held)
