"""Checks the types of what a program gives to `perplexity` and `compare`, before any work."""

import os
import reprlib
from collections.abc import Callable
from numbers import Integral
from typing import Any

import mlx.core as mx
import numpy as np

from ..errors import InputError


def is_name(value: object) -> bool:
    """Of a file, a folder or something on the hub."""
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    return isinstance(name, str) and name != "" and "\0" not in name


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _optional(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or test(value)


_KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(
        ("context", "windows", "kv_bits", "key_bits", "value_bits"),
        ("a whole number", _optional(_is_whole)),
    ),
    **dict.fromkeys(
        ("bos", "stock", "trust_remote_code"),
        ("True or False", lambda value: isinstance(value, bool | np.bool_)),
    ),
    **dict.fromkeys(("model", "reference"), ("a folder or a hub name", is_name)),
    "dataset": ("the name of a data set", _optional(lambda x: isinstance(x, str) and is_name(x))),
    "gelu": ("a string", lambda value: isinstance(value, str)),
    "output": ("the path of a page", _optional(is_name)),
    "progress": ("a function", _optional(callable)),
    "group": (
        "what mx.distributed.init gives",
        _optional(lambda value: isinstance(value, mx.distributed.Group)),
    ),
}


def check_arguments(**given: object) -> None:
    for name, value in given.items():
        wanted, fits = _KINDS[name]
        if not fits(value):
            raise InputError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")
