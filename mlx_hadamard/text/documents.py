"""Reads text files and data sets as lists of documents."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..errors import InputError, first_line

WIKITEXT2 = "wikitext2"
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet")


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8, UTF-16 or UTF-32
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not {error.encoding.upper()} text (line {line}). It may be Windows-1252, "
            "another old encoding, or compressed. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes. If it is text, save it as UTF-8.")
    return _unix_lines(text.lstrip("\ufeff").removesuffix("\x1a"))


def _json_records(path: Path) -> list[tuple[str, Any]]:
    """The values of a file of JSON lines, of indented objects, or of one array."""
    text, decoder = _read_text(path), json.JSONDecoder()
    records, at, line = [], 0, 1
    while at < len(text):
        end = at + 1
        if not text[at].isspace() and text[at] != "\ufeff":
            try:
                value, end = decoder.raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line}, is not valid JSON: {error}.") from None
            records += [
                (f"line {line}", v) for v in (value if isinstance(value, list) else [value])
            ]
        line += text.count("\n", at, end)
        at = end
    return records


def _parquet_records(path: Path) -> list[tuple[str, Any]]:
    import pyarrow.parquet  # slow to import, and seldom needed

    try:
        rows = pyarrow.parquet.read_table(path).to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from None
    return [(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _document(record: Any, where: str, tokenizer: TokenizerWrapper) -> str:
    fields = record if isinstance(record, dict) else {}
    if isinstance(fields.get("text"), str):
        return _unix_lines(fields["text"])
    if not isinstance(fields.get("messages"), list):
        raise InputError(f'{where}, needs a "text" string or a "messages" list.')
    messages = fields["messages"]
    if not all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in messages):
        raise InputError(f'{where}: each message needs a "role" and a "content".')
    if not tokenizer.has_chat_template:
        return "\n".join(f"{turn['role']}: {turn['content']}" for turn in messages)
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise InputError(f"{where}, does not fit the model's chat template: {error}") from None


def read_file(file: str | os.PathLike[str], tokenizer: TokenizerWrapper) -> list[str]:
    """Plain text is one document. JSON lines and Parquet hold one in each record."""
    path = Path(file).expanduser()
    if path.is_dir() or not path.exists():
        raise InputError(f"There is no file {path}.")
    suffix = path.suffix.lower()
    if suffix in _RECORD_SUFFIXES:
        records = _parquet_records(path) if suffix == ".parquet" else _json_records(path)
        documents = [_document(value, f"{path}, {where}", tokenizer) for where, value in records]
    else:
        documents = [_read_text(path)]
    if not any(document.strip() for document in documents):
        raise InputError(f"{path} holds no text.")
    return documents


def _dataset_file(name: str, split: str) -> tuple[str, str]:
    if name == WIKITEXT2:
        return "Salesforce/wikitext", f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"
    files = sorted(huggingface_hub.list_repo_files(name, repo_type="dataset"))
    tables = [file for file in files if file.endswith((".parquet", ".jsonl"))]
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
