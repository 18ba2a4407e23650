"""Runs a CUDA kernel without a GPU, as C++. Inputs are MLX's own memory, so writes to them stay."""

import ctypes
import functools
import math
import re
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlx_hadamard import kernels
from mlx_hadamard.backends import graphs
from mlx_hadamard.kernels import dispatch, selfcheck
from mlx_hadamard.kernels.cpu.buffers import address
from mlx_hadamard.kernels.gpu import (
    backend,
    checked,
    cuda,
    delta_net,
    gradients,
    jit,
    launches,
    nvrtc,
    token_ops,
    trellis,
)
from mlx_hadamard.kernels.gpu.tensor_cores import tables
from mlx_hadamard.kernels.gpu.variant import read
from support.shims.metal_shim import shared_library

_GUARD = 256  # bytes of NaN on each side of every output
_verdicts = {}  # apart from those of the Metal shim


@functools.cache
def _build(name, source):
    parameters = re.search(rf"void {name}\((.*?)\)", source)[1].split(",")
    arguments = ", ".join(f"Buffer{{{i}}}" for i in range(len(parameters)))
    body = source.replace(read("ptx.cu"), "").replace("struct alignas(16)", "struct")
    header = Path(__file__).with_suffix(".h")
    text = f'#define PARAMETERS {len(parameters)}\n#include "{header}"\n'
    text += f"namespace {{\n{body}\n}}\n"  # or libraries would share their static arrays
    text += f"void shim::call() {{ {name}({arguments}); }}"
    return shared_library(text, "-O1", "-fno-strict-aliasing")


def kernel(name, source, shared_bytes):
    """Stands in for `cuda.kernel`."""

    def run(inputs, scalars, output_shapes, output_dtypes, grid, threadgroup):
        library = _build(name, source)
        inputs = [x if memoryview(x).c_contiguous else mx.contiguous(x) for x in inputs]
        mx.eval(inputs)
        outputs = list(zip(output_shapes, output_dtypes, strict=True))
        memory = [np.full(2 * _GUARD + math.prod(s) * d.size, 255, np.uint8) for s, d in outputs]
        integers = np.array(scalars, np.int32)
        pointers = [*map(address, inputs), *(x.ctypes.data + _GUARD for x in memory)]
        words = np.concatenate([np.array(pointers).view(np.int32), integers, np.zeros(1, np.int32)])
        pointers += [integers.ctypes.data + 4 * i for i in range(len(integers))]
        pointers.append(words.ctypes.data)
        shared = np.frombuffer((ctypes.c_uint8 * 2**18).in_dll(library, "dynamic_shared"), np.uint8)
        shared[:] = 255
        given, threads = (ctypes.c_void_p * len(pointers))(*pointers), threadgroup[0]
        assert library.run(given, threads, grid[0] // threads, 1) == 0, "a barrier never opened"
        edges = [
            shared[shared_bytes:],
            *(x[:_GUARD] for x in memory),
            *(x[-_GUARD:] for x in memory),
        ]
        assert all((edge == 255).all() for edge in edges), "a stray write"
        return [
            mx.array(x[_GUARD:-_GUARD]).view(dtype).reshape(shape)
            for x, (shape, dtype) in zip(memory, outputs, strict=True)
        ]

    return run


def install(monkeypatch):
    """A GPU of three multiprocessors, which compiles no graphs."""
    for module in backend, checked, delta_net, gradients, jit, launches, tables, token_ops, trellis:
        monkeypatch.setattr(module, "is_cuda", lambda: True)
    monkeypatch.setattr(cuda, "kernel", kernel)
    monkeypatch.setattr(cuda, "multiprocessors", lambda: 3)
    monkeypatch.setattr(cuda, "shared_memory", lambda: 227 << 10)
    monkeypatch.setattr(nvrtc, "architecture", lambda: 90)
    monkeypatch.setattr(backend, "has_qqmm", lambda: False)
    monkeypatch.setattr(graphs, "inference_graph", lambda function: function)
    monkeypatch.setattr(dispatch, "on_cpu", lambda: False)
    monkeypatch.setattr(kernels, "compute_dtype", lambda stored: stored)
    monkeypatch.setattr(selfcheck, "_verdicts", _verdicts)
