"""Loads the compiled kernels, and gives them and MLX an optimized BLAS."""

import ctypes
import functools
import math
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from . import build, openblas, structs

# Arguments: p is a pointer, i a 64-bit integer, b a bool.
_SIGNATURES = {
    "mh_set_threads": "i",
    "mh_set_blas": "pp",
    "mh_redirect": "pp",
    "mh_transform": "ppiipppbp",
    "mh_linear": "ppippppp",
    "mh_split_heads": "ppppiipp",
    "mh_attention": "p",
    "mh_packed_attention": "pi",
    "mh_delta_rule": "ppppippii",
    "mh_decode": "pipii",
    "mh_cross_entropy": "pppii",
    "mh_divergence": "ppppii",
    "mh_sample": "pppii",
    "mh_draw": "pippp",
    "mh_gram": "ppii",
    "mh_sweep": "pppppppppiiiip",
    "mh_trellis_sweep": "pi",
    "mh_look_up": "pppi",
    "mh_unpack": "pp",
    "mh_range_gradients": "ppippp",
    "mh_activation_gradient": "pppiip",
    "mh_attention_gradients": "ppppp",
    "mh_softmax": "pppii",
}
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "b": ctypes.c_bool}

failures: list[str] = []


def thread_count() -> int:
    """OMP_NUM_THREADS, or the cores that this process may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no container, or one without a limit
        return cores


def variant() -> str:
    """The fastest build that this processor runs, or the one that MLX_HADAMARD_CPU names."""
    supported = build.supported_variants()
    asked = os.environ.get("MLX_HADAMARD_CPU", supported[0])
    if asked not in supported:
        raise OSError(f"MLX_HADAMARD_CPU is {asked!r}, but this processor runs {supported}")
    return asked


def _library_path() -> Path:
    shipped = build.FOLDER / build.library_name(variant())
    if shipped.exists():
        return shipped
    return build.compile_library(
        variant(), user_cache_path("mlx-hadamard")
    )  # a checkout, never installed


def _load() -> ctypes.CDLL:
    kernels, blas = ctypes.CDLL(str(_library_path())), openblas.load()
    for name, signature in _SIGNATURES.items():
        getattr(kernels, name).argtypes = [_TYPES[letter] for letter in signature]
    structs.check_sizes(kernels)
    kernels.mh_set_threads(thread_count())
    kernels.mh_set_blas(blas.scipy_cblas_sgemm, blas.scipy_cblas_ssyrk)
    if os.environ.get("MLX_HADAMARD_BLAS") != "mlx":
        _redirect_mlx(kernels, blas)
    return kernels


def _redirect_mlx(kernels: ctypes.CDLL, blas: ctypes.CDLL) -> None:
    """Point MLX's own matmul and factorizations at OpenBLAS, for the whole process."""
    if not kernels.mh_redirect(b"cblas_sgemm", kernels.mh_sgemm):
        warnings.warn("MLX keeps its own BLAS, so its CPU matmul may be slow.", stacklevel=1)
    for name in openblas.LAPACK:
        kernels.mh_redirect(name.encode(), getattr(blas, f"scipy_{name}"))


@functools.cache
def load() -> ctypes.CDLL | None:
    """The kernels, or None with one warning. Other systems have a tuned BLAS, and need none."""
    if sys.platform != "linux":
        return None
    try:
        return _load()
    except (OSError, AttributeError) as error:
        failures.append(str(error))
        warnings.warn(f"The fast CPU kernels are off, so this will be slow: {error}", stacklevel=1)
        return None


def native() -> Any:
    """For code that runs only once `load` has succeeded."""
    return load()
