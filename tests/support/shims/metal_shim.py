"""Runs a Metal kernel on Linux: MLX writes its full source, and a C++ compiler builds that."""

import ctypes
import functools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

from support.shims import address_spaces

_metal_kernel = mx.fast.metal_kernel
_SHIM = Path(__file__).with_suffix(".h")
_GUARD = 256  # bytes of NaN on each side of every buffer
_POSITIONS = {
    "thread_position_in_threadgroup": "uint3{(uint)current, 0, 0}",
    "threadgroup_position_in_grid": "position",
}


@functools.cache
def compiler():
    """A C++ compiler that has the 16-bit float type, or None."""
    for command in ["c++"], [sys.executable, "-m", "ziglang", "c++"]:
        try:
            probe = [*command, "-x", "c++", "-c", "-", "-o", os.devnull]
            subprocess.run(probe, input=b"_Float16 x;", check=True, capture_output=True)
            return command
        except (OSError, subprocess.CalledProcessError):
            continue
    return None


def shared_library(text, *options):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "kernel.cpp").write_text(text)
        flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-fvisibility-inlines-hidden", *options]
        command = [*compiler(), *flags, "kernel.cpp", "-o", "kernel.so"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return ctypes.CDLL(f"{scratch}/kernel.so")


def _generated_source(kernel, inputs, call):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as printed:
        stdout = os.dup(1)
        os.dup2(printed.fileno(), 1)
        try:
            mx.export_function(
                f"{scratch}/kernel.mlxfn",
                lambda *arrays: kernel(inputs=list(arrays), verbose=True, stream=mx.gpu, **call),
                *inputs,
            )
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        printed.seek(0)
        return printed.read().split("```")[1]


@functools.cache
def _build(source):
    if address_spaces.clang():
        errors = address_spaces.errors_in(source)
        assert not errors, errors
    parameters = re.findall(r"(\w+) \[\[(buffer\(\d+\)|\w+)\]\]", source.split("[[kernel]]")[1])
    buffers = [name for name, attribute in parameters if attribute.startswith("buffer")]
    arguments = [f"Buffer{{{i}}}" for i in range(len(buffers))]
    arguments += [_POSITIONS[name] for name, _ in parameters[len(buffers) :]]
    body, instance = re.match(
        r"(.*)template \[\[host_name.*decltype\((.*?)\)", source, re.S
    ).groups()
    # Even without clang: a `constant` buffer cannot be passed where Metal expects a `device` one.
    assert not set(re.findall(r"constant \w+\* (\w+)", body)) & set(
        re.findall(r"load8<\w+>\((\w+)", body)
    )
    body = body.replace("#define SHARED threadgroup", "#define SHARED static")
    text = (
        f'#include "{_SHIM}"\n{body}\nvoid shim::call() {{ {instance}({", ".join(arguments)}); }}'
    )
    return shared_library(text), buffers


def _guarded(data):
    return np.pad(np.frombuffer(data, np.uint8), _GUARD, constant_values=255)


def metal_kernel(name, input_names, output_names, source, header):
    """Stands in for `mx.fast.metal_kernel`."""
    kernel = _metal_kernel(name, input_names, output_names, source, header=header)

    def run(inputs, **call):
        library, order = _build(_generated_source(kernel, inputs, call))
        memory = {}
        for key, x in zip(input_names, inputs, strict=True):
            memory[key] = _guarded(np.array(mx.contiguous(x).reshape(-1).view(mx.uint8)).tobytes())
            memory[f"{key}_shape"] = _guarded(np.array(x.shape, np.int32).tobytes())
            memory[f"{key}_ndim"] = _guarded(np.int32(x.ndim).tobytes())
        outputs = list(zip(output_names, call["output_shapes"], call["output_dtypes"], strict=True))
        for key, shape, dtype in outputs:
            memory[key] = _guarded(b"\xff" * (int(np.prod(shape)) * dtype.size))
        pointers = (ctypes.c_void_p * len(order))(*(memory[k].ctypes.data + _GUARD for k in order))
        (across, down, _), threads = call["grid"], call["threadgroup"][0]
        assert library.run(pointers, threads, across // threads, down) == 0, (
            "a barrier never opened"
        )
        for data in memory.values():
            assert (data[:_GUARD] == 255).all() and (data[-_GUARD:] == 255).all(), "a stray write"
        return [
            mx.array(memory[key][_GUARD:-_GUARD]).view(dtype).reshape(shape)
            for key, shape, dtype in outputs
        ]

    return run
