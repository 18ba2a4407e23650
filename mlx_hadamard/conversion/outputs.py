"""The outputs that one conversion makes: one, or with lists of sizes one for each."""

import re
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError

_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS |= {"KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}
_MOST_BYTES = 1 << 62  # above any model, so a larger size asks for the same


class Output(NamedTuple):
    suffix: str  # of its folder and its hub name
    bits: int | None = None
    bpw: float | None = None
    size: int | None = None

    def folder(self, given: Path) -> Path:
        if not self.suffix:
            return given
        if given.name in ("", ".."):
            raise InputError(
                f"Several outputs are named after one folder, and {given} has no name."
            )
        return given.with_name(given.name + self.suffix)


def in_bytes(size: float | str, flag: str = "--size") -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", str(size), re.IGNORECASE | re.ASCII)
    if not found or found[2].upper() not in _UNITS or not (count := Decimal(found[1])):
        raise InputError(f"{flag} must be like 12GB, 11.5GiB, 800MB or 750MiB, not {size!r}.")
    return min(max(int(count * _UNITS[found[2].upper()]), 1), _MOST_BYTES)


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def outputs(bits: Any, bpw: Any, size: Any) -> list[Output]:
    """Each argument is None, a value or a list. Without any list, the one output has no suffix."""
    if not any(map(_is_list, (bits, bpw, size))):
        return [Output("", bits, bpw, None if size is None else in_bytes(size))]

    def each(value: Any) -> Sequence[Any]:
        return value if _is_list(value) else [] if value is None else [value]

    named = [Output(f"-{n}bit", bits=n) for n in each(bits)]
    named += [Output(f"-{float(x):g}bpw", bpw=x) for x in each(bpw)]
    named += [Output(f"-{''.join(str(x).split())}", size=in_bytes(x)) for x in each(size)]
    if not named:
        raise InputError("The list of sizes is empty.")
    suffixes = [output.suffix.lower() for output in named]
    if twice := next((suffix for suffix in suffixes if suffixes.count(suffix) > 1), None):
        raise InputError(f"The size {twice[1:]} is given twice.")
    return named
