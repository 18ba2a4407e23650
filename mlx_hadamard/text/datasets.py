"""Finds and downloads the files of one split of a data set on the hub."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ..errors import InputError, first_line, some
from .files import format_of, is_packed

WIKITEXT2 = "wikitext2"
# The words by which the `datasets` library knows a split, each in the order of preference.
_TRAINING = ("train", "training")
_HELD_OUT = ("test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev")
_FORMATS = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SHARD_NUMBER = re.compile(r"\d+(?=-of-\d+).*")


def _split_word(name: str) -> str | None:
    words = re.findall(r"[^\W\d_]+", name.lower())
    return next((word for word in (*_TRAINING, *_HELD_OUT) if word in words), None)


def _split_of(file: str) -> str | None:
    """The innermost name decides, unless the file lies in the training split's own folder."""
    parts = file.lower().split("/")
    if set(parts) & set(_TRAINING):
        return _TRAINING[0]
    return next(filter(None, map(_split_word, reversed(parts))), None)


def _is_table(file: str) -> bool:
    """A plain .json file that names no split describes the data set, as dataset_info.json does."""
    path = Path(file)
    describes = format_of(path) == ".json" and not is_packed(path) and not _split_word(path.name)
    return format_of(path) in _FORMATS and not describes and not path.name.startswith(".")


def _split_files(name: str, files: list[str], training: bool) -> list[str]:
    """The split's first file, and the other shards of its series."""
    splits = {file: _split_of(file) for file in sorted(files) if _is_table(file)}
    if not splits:
        raise InputError(f"The data set {name} has no Parquet, JSON lines, CSV or TSV file.")
    # As on the hub, files that name no split are the training split.
    wanted = (*_TRAINING, None) if training else _HELD_OUT
    found = [file for word in wanted for file, split in splits.items() if split == word]
    if not found:
        lacking, flag = (
            ("training split to calibrate on", "--calibration")
            if training
            else ("test or validation split to score", "--text")
        )
        raise InputError(
            f"The data set {name} has no {lacking}, only {some(splits)}. To use such a file all "
            f"the same, download it and give it as {flag}."
        )
    first = found[0]
    series = _SHARD_NUMBER.sub("", first), format_of(Path(first))
    return [x for x in found if (_SHARD_NUMBER.sub("", x), format_of(Path(x))) == series]


@contextlib.contextmanager
def _asking_the_hub(name: str) -> Iterator[None]:
    try:
        yield
    except hub_errors.HFValidationError:
        raise InputError(f"There is no file or data set {name}.") from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        cause = first_line(error)
        raise InputError(
            f"The data set {name} could not be downloaded. Give a text file instead. ({cause})"
        ) from None


def dataset_files(name: str, training: bool) -> Iterator[Path]:
    """The training split, or else a held-out one. A shard is downloaded when it is asked for."""
    if name == WIKITEXT2:
        repository, split = "Salesforce/wikitext", "train" if training else "test"
        files = [f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet"]
    else:
        with _asking_the_hub(name):
            listed = huggingface_hub.list_repo_files(name, repo_type="dataset")
        repository, files = name, _split_files(name, listed, training)
    for file in files:
        with _asking_the_hub(name):
            path = huggingface_hub.hf_hub_download(repository, file, repo_type="dataset")
        yield Path(path)
