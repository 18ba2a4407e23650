"""Reads files, data sets and lists of strings as one text: their documents, joined by two newlines.

The text comes in chunks, and a file is read only as far as its chunks are asked for.
"""

import os
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..checkpoint.files import display_name
from ..errors import InputError
from .datasets import dataset_files
from .files import format_of, read_chunks
from .files import text_files as text_files
from .json_records import json_records
from .records import check_unicode, document, unix_lines
from .tables import csv_records, parquet_records

Text = str | os.PathLike[str] | tuple[str, ...]  # a path, or the documents themselves
_READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_records),
    **dict.fromkeys((".csv", ".tsv"), csv_records),
    ".parquet": parquet_records,
}


def _documents(paths: Iterable[Path], tokenizer: TokenizerWrapper) -> Iterator[Iterable[str]]:
    """The chunks of each. Plain text is one document, and so is each record of a table."""
    for path in paths:
        if (records := _READERS.get(format_of(path))) is None:
            yield read_chunks(path)
            continue
        for where, record in records(path):
            try:
                text = document(record, tokenizer)
            except InputError as error:
                raise InputError(f"{path}, {where}, {error}") from None
            check_unicode(text, f"{path}, {where},")
            yield [text]


def _joined(documents: Iterable[Iterable[str]], name: object) -> Iterator[str]:
    blank = True
    for number, chunks in enumerate(documents):
        if number:
            yield "\n\n"
        for chunk in chunks:
            blank = blank and not chunk.strip()
            yield chunk
    if blank:
        raise InputError(f"{name} holds no text.")


def _located(file: str | os.PathLike[str]) -> tuple[Path, bool]:
    """Its path, and whether anything is there."""
    if not os.fspath(file):  # as a path, it would mean the current folder
        raise InputError("The name of the text file is empty.")
    try:
        path = Path(file).expanduser()
        return path, path.exists()
    except (OSError, RuntimeError, TypeError) as error:  # too long, an unknown user, or bytes
        cause = getattr(error, "strerror", error)
        raise InputError(f"The text file {reprlib.repr(file)} cannot be found: {cause}") from None


def as_text(given: str | os.PathLike[str] | Sequence[str] | None) -> Text | None:
    """A caller's path as it is, and a list of documents checked."""
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        _located(given)  # it need not exist: calibration also takes a data set's name
        return given
    if not isinstance(given, Sequence) or not all(isinstance(text, str) for text in given):
        raise InputError("A text must be a path, or a list of strings that are its documents.")
    if not any(text.strip() for text in given):
        raise InputError("The list of documents holds no text.")
    for number, text in enumerate(given, 1):
        check_unicode(text, f"Document {number} of the list")
    return tuple(given)


def read_documents(text: Text, tokenizer: TokenizerWrapper) -> Iterator[str]:
    """Of a file, a folder of them, or a list."""
    if isinstance(text, tuple):
        return _joined(([unix_lines(each)] for each in text), "The list of documents")
    path, exists = _located(text)
    if not exists:
        raise InputError(f"There is no file {path}.")
    return _joined(_documents(text_files(path), tokenizer), path)


def read_dataset(name: str, tokenizer: TokenizerWrapper, *, training: bool) -> Iterator[str]:
    return _joined(_documents(dataset_files(name, training), tokenizer), f"The data set {name}")


def text_name(text: Text) -> str:
    return "a list of strings" if isinstance(text, tuple) else display_name(text)
