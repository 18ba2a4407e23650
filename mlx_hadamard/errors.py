"""The error that a user can mend."""

from collections.abc import Collection, Iterable


class InputError(ValueError):
    """A model, file or setting cannot be used. The message names the cause and the cure."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    return (str(error).strip() or repr(error)).splitlines()[0]


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        raise InputError(f"{name} must be one of {', '.join(map(str, allowed))}, not {value!r}.")


def some(names: Iterable[str], most: int = 3) -> str:
    """A few of `names`, for a message."""
    listed = sorted(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
