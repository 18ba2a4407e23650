"""Reads JSON lines, indented objects or an array, and holds only one record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from . import files
from .files import Record, RecordTooLong
from .records import is_turn

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte order marks
_LONGEST_WORD = 16  # such as -Infinity, or the escapes of a surrogate pair
_DECODER = json.JSONDecoder()


class _Reader:
    """A place in a file, and the text from there on that has been read."""

    def __init__(self, path: Path) -> None:
        self.path, self._chunks = path, files.read_chunks(path)
        self._text, self._at = "", 0
        self.line, self.passed = 1, 0  # the second is in characters

    def _read_more(self) -> bool:
        """It doubles what is held, so that a long value is parsed only a few times."""
        held, added = [self._text[self._at :]], 0
        for chunk in self._chunks:
            held.append(chunk)
            added += len(chunk)
            if added > min(len(held[0]), files.MOST_RECORD_CHARACTERS - len(held[0])):
                break
        self._text, self._at = "".join(held), 0
        return added > 0

    def _pass(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self.passed += end - self._at
        self._at = end

    def has_more(self) -> bool:
        """Passes over white space."""
        while True:
            self._pass(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text):
                return True
            if not self._read_more():
                return False

    def take(self, mark: str) -> bool:
        if found := self.has_more() and self._text[self._at] == mark:
            self._pass(self._at + 1)
        return found

    def invalid(self, cause: object) -> InputError:
        return InputError(f"{self.path}, line {self.line}, is not valid JSON: {cause}.")

    def check_length(self, characters: int, line: int) -> None:
        if characters > files.MOST_RECORD_CHARACTERS:
            raise RecordTooLong(self.path, f"line {line}")

    def value(self) -> Any:
        self.has_more()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                cause = f"{error.msg.removesuffix(' at')} at line {line}"
                near_end = error.pos > len(self._text) - _LONGEST_WORD
                may_go_on = near_end or error.msg.startswith("Unterminated string")
            except (ValueError, RecursionError) as error:
                cause, may_go_on = str(error), False
            if may_go_on:
                self.check_length(len(self._text) - self._at, self.line)
            if not (may_go_on and self._read_more()):
                raise self.invalid(cause)
        self.check_length(end - self._at, self.line)
        self._pass(end)
        return value


def _elements(reader: _Reader) -> Iterator[Any]:
    """Of the array whose opening bracket has been taken."""
    if reader.take("]"):
        return
    yield reader.value()
    while not reader.take("]"):
        if not reader.take(","):
            raise reader.invalid("Expecting ',' or ']'")
        yield reader.value()


def _array(reader: _Reader) -> Iterator[Record]:
    """An array that starts with a message is one conversation. Any other holds records."""
    line, start, turns = reader.line, reader.passed, list[Any]()
    for number, value in enumerate(_elements(reader), 1):
        if turns or (number == 1 and is_turn(value)):
            reader.check_length(reader.passed - start, line)
            turns.append(value)
        else:
            yield f"record {number} from line {line}", value
    if turns:
        yield f"line {line}", turns


def json_records(path: Path) -> Iterator[Record]:
    reader = _Reader(path)
    while reader.has_more():
        if reader.take("["):
            yield from _array(reader)
        else:
            yield f"line {reader.line}", reader.value()
