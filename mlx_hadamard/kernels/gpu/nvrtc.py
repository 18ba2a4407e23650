"""Compiles CUDA source with the NVRTC that MLX links, and keeps the machine code on disk.

`mx.fast.cuda_kernel` would compile in every process, and spends seconds on headers alone.
"""

import contextlib
import ctypes
import functools
import hashlib
import tempfile
from pathlib import Path

import mlx.core as mx
from platformdirs import user_cache_path

from ... import compat

_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def _library() -> ctypes.CDLL:
    return compat.library()


def _version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


@functools.cache
def architecture() -> int:
    """The GPU's compute capability, such as 90."""
    info = mx.device_info(mx.gpu)
    return 10 * int(info["compute_capability_major"]) + int(info["compute_capability_minor"])


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    data = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{kind}")(program, data)
    return data.raw


def _compile(source: str, options: tuple[bytes, ...]) -> bytes:
    nvrtc, program = _library(), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        flags = (ctypes.c_char_p * len(options))(*options)
        if nvrtc.nvrtcCompileProgram(program, len(options), flags):
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise RuntimeError(f"NVRTC failed: {log}")
        return _output(program, "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _keep(file: Path, data: bytes) -> None:
    """Another process sees the whole file or none."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        Path(scratch, file.name).write_bytes(data)
        Path(scratch, file.name).replace(file)


def machine_code(source: str) -> bytes:
    """A file of it starts with a checksum, since the driver may crash on damaged code."""
    options = b"--std=c++17", b"-default-device", f"--gpu-architecture=sm_{architecture()}".encode()
    key = hashlib.sha256(repr((source, options, _version())).encode()).hexdigest()[:32]
    file = user_cache_path("mlx-hadamard") / "cuda" / key
    with contextlib.suppress(OSError):
        kept = file.read_bytes()
        if hashlib.sha256(code := kept[_DIGEST_BYTES:]).digest() == kept[:_DIGEST_BYTES]:
            return code
    code = _compile(source, options)
    with contextlib.suppress(OSError):  # without a writable cache, each process compiles
        _keep(file, hashlib.sha256(code).digest() + code)
    return code
