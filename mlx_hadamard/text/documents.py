"""Reads text files and data sets as lists of documents."""

import bz2
import gzip
import json
import lzma
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..checkpoint.files import display_name
from ..errors import InputError, first_line
from .records import document, is_turn, unix_lines

Text = str | os.PathLike[str] | tuple[str, ...]  # a path, or the documents themselves
WIKITEXT2 = "wikitext2"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNPACKERS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
_CLUTTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def _read_bytes(path: Path) -> bytes:
    data, unpack = path.read_bytes(), _UNPACKERS.get(path.suffix.lower())
    try:
        return unpack(data) if unpack else data
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is cut off, or is not a {path.suffix} file: {error}.") from None


def read_text(path: Path) -> str:
    data = _read_bytes(path)
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not {error.encoding.upper()} text (line {line}). It may be Windows-1252, "
            "another old encoding, or an archive. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes. If it is text, save it as UTF-8.")
    return unix_lines(text.lstrip("\ufeff").removesuffix("\x1a"))


def json_records(path: Path) -> list[tuple[str, Any]]:
    """The values of a file of JSON lines, of indented objects, or of one array."""
    text, decoder = read_text(path), json.JSONDecoder()
    records, at, line = [], 0, 1
    while at < len(text):
        end = at + 1
        if not text[at].isspace() and text[at] != "\ufeff":
            try:
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line}, is not valid JSON: {error}.") from None
            if isinstance(value, list) and not all(map(is_turn, value)):
                records += [(f"record {n} from line {line}", v) for n, v in enumerate(value, 1)]
            else:
                records.append((f"line {line}", value))
        line += text.count("\n", at, end)
        at = end
    return records


def _parquet_records(path: Path) -> list[tuple[str, Any]]:
    import pyarrow.parquet  # slow to import, and seldom needed

    try:
        rows = pyarrow.parquet.read_table(pyarrow.BufferReader(_read_bytes(path))).to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from None
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _documents(path: Path, tokenizer: TokenizerWrapper) -> list[str]:
    suffix = Path(path.stem if path.suffix.lower() in _UNPACKERS else path).suffix.lower()
    if suffix not in (*_JSON_SUFFIXES, ".parquet"):
        return [read_text(path)]
    documents = []
    for where, record in _parquet_records(path) if suffix == ".parquet" else json_records(path):
        try:
            documents.append(document(record, tokenizer))
        except InputError as error:
            raise InputError(f"{path}, {where}, {error}") from None
    return documents


def is_plain(path: Path) -> bool:
    """Whether a file of this name is read as the characters that it holds."""
    return path.suffix.lower() not in (*_UNPACKERS, ".parquet")


def text_files(path: Path) -> list[Path]:
    """A file itself, or all below a folder in the order of their names, but no hidden ones."""
    if not path.is_dir():
        return [path]
    shown = (x for x in sorted(path.iterdir()) if x.name[0] != "." and x.name not in _CLUTTER)
    # A link to a folder is not followed, since it may lead back here.
    wanted = (x for x in shown if x.is_file() or (x.is_dir() and not x.is_symlink()))
    return [file for entry in wanted for file in text_files(entry)]


def read_file(file: str | os.PathLike[str], tokenizer: TokenizerWrapper) -> list[str]:
    """A file, or a folder of them. Plain text is one document, and so is each record of a table."""
    path = Path(file).expanduser()
    if not os.fspath(file):  # as a path, it would mean the current folder
        raise InputError("The name of the text file is empty.")
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    documents = [text for each in text_files(path) for text in _documents(each, tokenizer)]
    if not any(text.strip() for text in documents):
        raise InputError(f"{path} holds no text.")
    return documents


def as_text(given: str | os.PathLike[str] | Sequence[str] | None) -> Text | None:
    """A caller's path as it is, and a list of documents checked."""
    if given is None or isinstance(given, str | os.PathLike):
        return given
    if not isinstance(given, Sequence) or not all(isinstance(text, str) for text in given):
        raise InputError("A text must be a path, or a list of strings that are its documents.")
    if not any(text.strip() for text in given):
        raise InputError("The list of documents holds no text.")
    return tuple(given)


def read_documents(text: Text, tokenizer: TokenizerWrapper) -> list[str]:
    return list(map(unix_lines, text)) if isinstance(text, tuple) else read_file(text, tokenizer)


def text_name(text: Text) -> str:
    return "a list of strings" if isinstance(text, tuple) else display_name(text)


def _dataset_file(name: str, split: str) -> tuple[str, str]:
    if name == WIKITEXT2:
        return "Salesforce/wikitext", f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
    files = sorted(huggingface_hub.list_repo_files(name, repo_type="dataset"))
    tables = [
        file for file in files if file.endswith((".parquet", ".jsonl", ".jsonl.gz", ".json.gz"))
    ]
    if not tables:
        raise InputError(f"The data set {name} has no .parquet or .jsonl file.")
    return name, next((file for file in tables if split in file), tables[0])


def read_dataset(name: str, split: str, tokenizer: TokenizerWrapper) -> list[str]:
    """WikiText-2, or the first file of a split of a data set on the hub."""
    try:
        path = huggingface_hub.hf_hub_download(*_dataset_file(name, split), repo_type="dataset")
    except InputError:
        raise
    except hub_errors.HFValidationError:
        raise InputError(f"There is no file or data set {name}.") from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = first_line(error)
        raise InputError(
            f"The data set {name} could not be downloaded. Give a text file instead. ({cause})"
        ) from None
    return read_file(path, tokenizer)
