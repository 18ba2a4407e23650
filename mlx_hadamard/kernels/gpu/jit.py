"""Turns a kernel's source file and its constants into a CUDA or a Metal kernel, and runs it."""

import functools
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx

_SOURCES = Path(__file__).with_name("src")


@functools.cache
def is_cuda() -> bool:
    return mx.cuda.is_available()


def _read(name: str) -> str:
    """A source file with its own includes pasted in, since MLX compiles from a string."""
    text = (_SOURCES / name).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: _read(match[1]), text, flags=re.MULTILINE)


def _literal(value: float) -> str:
    return f"{value:.9e}f" if isinstance(value, float) else str(int(value))


@functools.cache
def _kernel(
    file: str,
    constants: tuple[tuple[str, float], ...],
    inputs: tuple[tuple[str, mx.Dtype], ...],
    outputs: tuple[str, ...],
    shared_bytes: int,
    cuda: bool,
) -> Any:
    suffix = "cu" if cuda else "metal"
    defines = "".join(f"#define {name} {_literal(value)}\n" for name, value in constants)
    header = defines + _read(f"dialect.{suffix}") + _read("helpers.h")
    name = f"{Path(file).stem}_{zlib.crc32(repr((constants, inputs)).encode()):08x}"
    arguments = name, [key for key, _ in inputs], outputs, _read(f"begin.{suffix}") + _read(file)
    if cuda:
        return mx.fast.cuda_kernel(*arguments, header=header, shared_memory=shared_bytes)
    return mx.fast.metal_kernel(*arguments, header=header)


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. `constants` must hold THREADS, the size of a thread group."""

    file: str
    constants: dict[str, float]
    inputs: dict[str, mx.array]
    outputs: Mapping[str, tuple[int, ...]]
    dtype: mx.Dtype
    groups: tuple[int, int]
    shared_bytes: int = 0
    other_dtypes: Mapping[str, mx.Dtype] = field(default_factory=dict)  # of outputs not in `dtype`

    @property
    def variant(self) -> tuple[Any, ...]:
        """All that decides the compiled code."""
        inputs = tuple((name, array.dtype) for name, array in self.inputs.items())
        constants = tuple(self.constants.items())
        return self.file, constants, inputs, tuple(self.outputs), self.shared_bytes, is_cuda()

    def __call__(self) -> list[mx.array]:
        threads = self.constants["THREADS"]
        return _kernel(*self.variant)(
            inputs=list(self.inputs.values()),
            template=[("T", self.dtype)],
            grid=(self.groups[0] * threads, self.groups[1], 1),
            threadgroup=(threads, 1, 1),
            output_shapes=list(self.outputs.values()),
            output_dtypes=[self.other_dtypes.get(name, self.dtype) for name in self.outputs],
        )
