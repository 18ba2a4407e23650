"""Writes the CUDA source around kernels' bodies, which MLX itself does only for Metal."""

import ctypes
import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import mlx.core as mx

from ... import compat
from .nvrtc import machine_code
from .variant import Variant, read


@functools.cache
def _attribute(number: int) -> int:
    """The value of a `CUdevice_attribute`."""
    value = ctypes.c_int()
    compat.library().cuDeviceGetAttribute(ctypes.byref(value), number, 0)
    return value.value


def multiprocessors() -> int:
    return _attribute(16)


def shared_memory() -> int:
    """The most bytes that a thread group can have."""
    return _attribute(97)


def type_name(dtype: mx.Dtype) -> str:
    return "bool" if dtype == mx.bool_ else str(dtype).rpartition(".")[2] + "_t"


class Function(NamedTuple):
    """A kernel's body as a device function, which runs one thread group."""

    variant: Variant
    shapes: tuple[tuple[str, int], ...]  # of the inputs that it measures, the number of axes
    scalars: tuple[str, ...]

    @property
    def integers(self) -> list[str]:
        sizes = [f"{name}_{axis}" for name, count in self.shapes for axis in range(count)]
        return [*sizes, *self.scalars]

    @property
    def pointers(self) -> list[str]:
        """Their types."""
        inputs = [f"const {type_name(dtype)}*" for _, dtype in self.variant.inputs]
        return inputs + [f"{type_name(dtype)}*" for _, dtype in self.variant.outputs]

    def source(self, name: str, waits: bool) -> str:
        """Only in a megakernel does AWAIT wait. A body that has none starts with it."""
        variant, body = self.variant, read(self.variant.file)
        arrays = (key for key, _ in (*variant.inputs, *variant.outputs))
        parameters = [*map(" ".join, zip(self.pointers, arrays, strict=True))]
        parameters += [f"const int {key}" for key in self.integers]
        parameters += ["const i64 group", "const Awaited awaited"]
        lines = [
            f"{variant.defines}#define AWAIT() {'await(awaited.done, awaited.all)' * waits}",
            f"#define AWAIT_EARLY() {'await(awaited.done, awaited.early)' * waits}",
            f"FUNCTION void {name}({', '.join(parameters)}) {{",
            f"using T = {type_name(variant.dtype)};",
            "const int t = thread_index();",
        ]
        for key, count in self.shapes:
            sizes = ", ".join(f"{key}_{axis}" for axis in range(count))
            lines.append(f"const int {key}_shape[] = {{{sizes}}}, {key}_ndim = {count};")
        text = "\n".join([*lines, "" if "AWAIT" in body else "AWAIT();", body, "}\n"])
        return text + "".join(f"#undef {key}\n" for key in re.findall(r"#define (\w+)", text))


def module(name: str, functions: str, bounds: str, parameters: Iterable[str], body: str) -> str:
    start = f'extern "C" __global__ __launch_bounds__({bounds}) void {name}'
    kernel = f"{start}({', '.join(parameters)}) {{\n{body}\n}}\n"
    return read("dialect.cu") + read("helpers.h") + functions + kernel


def source_alone(function: Function) -> str:
    types = [*function.pointers, *["int"] * len(function.integers)]
    names = [f"p{index}" for index in range(len(types))]
    constants = dict(function.variant.constants)
    return module(
        function.variant.name,
        functions=function.source("run", waits=False),
        bounds=", ".join(str(constants[x]) for x in ("THREADS", "RESIDENT") if x in constants),
        parameters=map(" ".join, zip(types, names, strict=True)),
        body=f"run({', '.join(names)}, blockIdx.x, {{}});",
    )


def kernel(name: str, source: str, shared_bytes: int) -> Callable[..., list[mx.array]]:
    # With the static arrays this may pass 48 KiB, which MLX asks for only above 48,000 bytes.
    return functools.partial(
        mx.fast.precompiled_cuda_kernel,
        name=name,
        compiled_source=machine_code(source),
        shared_memory=max(shared_bytes, 48 << 10) if shared_bytes > 28 << 10 else shared_bytes,
        ensure_row_contiguous=True,
    )


@functools.cache
def kernel_alone(function: Function, shared_bytes: int) -> Callable[..., list[mx.array]]:
    return kernel(function.variant.name, source_alone(function), shared_bytes)
