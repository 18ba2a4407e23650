"""A kernel's source file, with all that decides its compiled code."""

import functools
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx

SOURCES = Path(__file__).with_name("src")


@functools.cache
def read(name: str) -> str:
    """A source file with its own includes pasted in, since it is compiled from a string."""
    text = (SOURCES / name).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: read(match[1]), text, flags=re.MULTILINE)


@functools.cache
def measured(file: str) -> tuple[str, ...]:
    """The arrays whose shapes a kernel may read."""
    return tuple(sorted(set(re.findall(r"(\w+)_shape\b", read(file)))))


def _literal(value: float) -> str:
    return f"{value:.9e}f" if isinstance(value, float) else str(int(value))


class Variant(NamedTuple):
    file: str
    constants: tuple[tuple[str, float], ...]
    inputs: tuple[tuple[str, mx.Dtype], ...]
    outputs: tuple[tuple[str, mx.Dtype], ...]
    dtype: mx.Dtype

    @property
    def name(self) -> str:
        return f"{Path(self.file).stem}_{zlib.crc32(repr(self).encode()):08x}"

    @property
    def defines(self) -> str:
        return "".join(f"#define {name} {_literal(value)}\n" for name, value in self.constants)
