"""The outputs that one conversion makes: one, or with lists of sizes one for each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..validation import in_bytes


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
