"""Finds text files, and reads each a chunk at a time, whatever its compression and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from ..errors import InputError

MOST_RECORD_CHARACTERS = 32_000_000
UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_CHUNK_BYTES = 1 << 16
_CLUTTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")

Record = tuple[str, Any]  # its place in the file, and its value


class RecordTooLong(InputError):
    def __init__(self, path: Path, where: str) -> None:
        super().__init__(
            f"{path}, {where}, is above the limit of {MOST_RECORD_CHARACTERS:,} characters for one "
            "record. Split it, or save it as a plain text file, which may have any size."
        )


def text_files(path: Path) -> list[Path]:
    """A file itself, or all below a folder in the order of their names, but no hidden ones."""
    if not path.is_dir():
        return [path]
    shown = (x for x in sorted(path.iterdir()) if x.name[0] != "." and x.name not in _CLUTTER)
    # A link to a folder is not followed, since it may lead back here.
    wanted = (x for x in shown if x.is_file() or (x.is_dir() and not x.is_symlink()))
    return [file for entry in wanted for file in text_files(entry)]


def is_packed(path: Path) -> bool:
    return path.suffix.lower() in UNPACKERS


def format_of(path: Path) -> str:
    """The suffix that says what the file holds, as ".jsonl" does in "a.jsonl.gz"."""
    return Path(path.stem if is_packed(path) else path).suffix.lower()


@contextlib.contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    try:
        with UNPACKERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if cause := getattr(error, "strerror", None):  # the system's, and not a decompressor's
            raise InputError(f"{path} cannot be read: {cause}.") from None
        raise InputError(f"{path} is cut off, or is not a {path.suffix} file: {error}.") from None


def read_chunks(path: Path) -> Iterator[str]:
    """The text of a file, with Unix line ends. No chunk is empty."""
    with unpacked(path) as file:
        data, line, begun = file.read(_CHUNK_BYTES), 1, False
        characters = codecs.getincrementaldecoder(json.detect_encoding(data))()  # UTF-8, 16 or 32
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        while data:
            following = file.read(_CHUNK_BYTES)
            try:
                text = decoder.decode(data, final=not following)
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
                raise InputError(
                    f"{path} is not {error.encoding.upper()} text (line {line}). It may be "
                    "Windows-1252, another old encoding, or an archive. Save it as UTF-8."
                ) from None
            if "\0" in text:
                raise InputError(f"{path} holds NUL bytes. If it is text, save it as UTF-8.")
            text = text if begun else text.lstrip("\ufeff")
            text = text if following else text.removesuffix("\x1a")  # DOS's end of a file
            if text:
                yield text
            data, line, begun = following, line + text.count("\n"), True
