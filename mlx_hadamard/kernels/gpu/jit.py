"""Turns a kernel's source file and its constants into a CUDA or a Metal kernel, and runs it."""

import functools
import itertools
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from .nvrtc import machine_code

_SOURCES = Path(__file__).with_name("src")


@functools.cache
def is_cuda() -> bool:
    return mx.cuda.is_available()


@functools.cache
def _read(name: str) -> str:
    """A source file with its own includes pasted in, since MLX compiles from a string."""
    text = (_SOURCES / name).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: _read(match[1]), text, flags=re.MULTILINE)


def _literal(value: float) -> str:
    return f"{value:.9e}f" if isinstance(value, float) else str(int(value))


class Variant(NamedTuple):
    """All that decides the compiled code."""

    file: str
    constants: tuple[tuple[str, float], ...]
    inputs: tuple[tuple[str, mx.Dtype], ...]
    outputs: tuple[tuple[str, mx.Dtype], ...]
    dtype: mx.Dtype

    @property
    def name(self) -> str:
        return f"{Path(self.file).stem}_{zlib.crc32(repr(self).encode()):08x}"

    def header(self, suffix: str) -> str:
        defines = "".join(f"#define {name} {_literal(value)}\n" for name, value in self.constants)
        return defines + _read(f"dialect.{suffix}") + _read("helpers.h")

    def body(self, suffix: str) -> str:
        return _read(f"begin.{suffix}") + _read(self.file)


@functools.cache
def _metal_kernel(variant: Variant) -> Any:
    names = ([name for name, _ in arrays] for arrays in (variant.inputs, variant.outputs))
    return mx.fast.metal_kernel(
        variant.name, *names, variant.body("metal"), header=variant.header("metal")
    )


def _cuda_type(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2] + "_t"


@functools.cache
def _measured(file: str) -> tuple[str, ...]:
    """The inputs whose shapes a kernel reads."""
    return tuple(sorted(set(re.findall(r"(\w+)_shape\b", _read(file)))))


def cuda_source(variant: Variant, axes: tuple[int, ...]) -> str:
    """With the names that MLX gives a Metal kernel. Each measured input has so many `axes`."""
    parameters = [f"const {_cuda_type(dtype)}* {name}" for name, dtype in variant.inputs]
    parameters += [f"{_cuda_type(dtype)}* {name}" for name, dtype in variant.outputs]
    lines = [f"using T = {_cuda_type(variant.dtype)};"]
    for name, count in zip(_measured(variant.file), axes, strict=True):
        sizes = [f"{name}_{axis}" for axis in range(count)]
        parameters += [f"int {size}" for size in sizes]
        lines.append(f"const int {name}_shape[] = {{{', '.join(sizes)}}}, {name}_ndim = {count};")
    start = f'extern "C" __global__ __launch_bounds__(THREADS) void {variant.name}'
    signature = f"{start}({', '.join(parameters)}) {{"
    return "\n".join([variant.header("cu"), signature, *lines, variant.body("cu"), "}"])


@functools.cache
def _cuda_kernel(variant: Variant, axes: tuple[int, ...]) -> Any:
    return functools.partial(
        mx.fast.precompiled_cuda_kernel,
        name=variant.name,
        compiled_source=machine_code(cuda_source(variant, axes)),
        ensure_row_contiguous=True,
    )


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

    @functools.cached_property
    def variant(self) -> Variant:
        return Variant(
            file=self.file,
            constants=tuple(self.constants.items()),
            inputs=tuple((name, array.dtype) for name, array in self.inputs.items()),
            outputs=tuple((name, self.other_dtypes.get(name, self.dtype)) for name in self.outputs),
            dtype=self.dtype,
        )

    def __call__(self) -> list[mx.array]:
        threads = self.constants["THREADS"]
        arguments = {
            "inputs": list(self.inputs.values()),
            "grid": (self.groups[0] * threads, self.groups[1], 1),
            "threadgroup": (threads, 1, 1),
            "output_shapes": list(self.outputs.values()),
            "output_dtypes": [dtype for _, dtype in self.variant.outputs],
        }
        if not is_cuda():
            return _metal_kernel(self.variant)(template=[("T", self.dtype)], **arguments)
        shapes = [self.inputs[name].shape for name in _measured(self.file)]
        return _cuda_kernel(self.variant, tuple(map(len, shapes)))(
            scalars=list(itertools.chain(*shapes)), shared_memory=self.shared_bytes, **arguments
        )
