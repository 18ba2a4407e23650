"""Checks values against type annotations, and names the one that does not fit."""

import functools
import inspect
import os
import re
import reprlib
import typing
from collections.abc import Callable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import pydantic

from .errors import InputError, first_line

_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS |= {"KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}
_UNITS |= {unit[0]: _UNITS[unit] for unit in ("KB", "MB", "GB", "TB")}
_MOST_BYTES = 1 << 62  # above any model, so a larger size asks for the same

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Record(pydantic.BaseModel, strict=True, extra="allow", allow_inf_nan=False):
    """A JSON object from a user's file. Its known keys must have their types exactly."""


_Record = TypeVar("_Record", bound=Record)


def parsed(kind: type[_Record], value: object, where: str) -> _Record:
    """`where` ends in the name of `value`, or in a colon and a space if that is a whole file."""
    try:
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
    key = ".".join(map(str, problem["loc"]))
    name = where + key if where.endswith(" ") or not key else f"{where}.{key}"
    if problem["type"] == "missing":
        raise InputError(f"{name} is missing.")
    wanted = "It must be an object" if problem["type"] == "model_type" else problem["msg"]
    raise InputError(f"{name} cannot be {reprlib.repr(problem['input'])}. {wanted}.")


def _plain(value: Any) -> Any:
    """NumPy's and MLX's arrays and numbers, as Python's lists and numbers."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    is_array = hasattr(value, "tolist") and not isinstance(value, type)
    return value.tolist() if is_array else value


def _check_path(name: str, path: str | os.PathLike[str]) -> None:
    try:
        Path(path).expanduser().stat()
    except FileNotFoundError:
        pass
    except (OSError, ValueError, RuntimeError) as error:  # the last is for ~nobody
        cause = getattr(error, "strerror", None) or first_line(error).rstrip(".")
        raise InputError(f"{name} cannot be {os.fspath(path)[:200]!r}: {cause}.") from None


@functools.cache
def _checker(hint: Any) -> pydantic.TypeAdapter[Any]:
    settings = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(hint, config=settings)


def _wanted(hint: Any) -> str:
    for option in typing.get_args(hint):
        if typing.get_origin(option) is Mapping:
            keys, values = map(inspect.formatannotation, typing.get_args(option))
            return f"It must map {keys} to {values}, as a dictionary does."
    return f"Its type is {inspect.formatannotation(hint).replace('collections.abc.', '')}."


def _checked(name: str, value: Any, hint: Any) -> Any:
    value = _plain(value)
    if os.PathLike[str] in typing.get_args(hint) and isinstance(value, str | os.PathLike):
        _check_path(name, value)
        return value
    try:
        _checker(hint).validate_python(value)
    except pydantic.ValidationError:
        raise InputError(f"{name} cannot be {reprlib.repr(value)}. {_wanted(hint)}") from None
    return value


def checks_arguments(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Refuses an argument of another type than its annotation, and a path that cannot be one."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checking(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        given = signature.bind(*args, **kwargs)
        for name, value in given.arguments.items():
            if (hint := signature.parameters[name].annotation) is not signature.empty:
                given.arguments[name] = _checked(name, value, hint)
        return function(*given.args, **given.kwargs)

    return checking


def in_bytes(size: float | str, flag: str = "--size", least: int = 1) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", str(size), re.IGNORECASE | re.ASCII)
    if not found or found[2].upper() not in _UNITS or (least and not Decimal(found[1])):
        raise InputError(f"{flag} must be like 12GB, 11.5GiB, 800MB or 750MiB, not {size!r}.")
    return min(max(int(Decimal(found[1]) * _UNITS[found[2].upper()]), least), _MOST_BYTES)
