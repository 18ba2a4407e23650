"""Loads OpenBLAS, and checks each of its routines that the kernels or MLX are given.

It picks its code by the processor's name and features. For an Arm processor that it does not know
that is a guess, and its code for SME has given wrong products.
"""

import _ctypes
import ctypes
import importlib.util
import itertools
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import numpy as np

LAPACK = ("spotrf_", "strtri_")
_CORE_VARIABLE = "OPENBLAS_CORETYPE"
_PLAIN_CORES = {"aarch64": "ARMV8", "x86_64": "NEHALEM"}
_ROW_MAJOR, _AS_IS, _TRANSPOSED, _UPPER = 101, 111, 112, 121
# Small products have code of their own, and so do the edges of tiles.
_SHAPES = (1, 37, 64), (5, 7, 3), (64, 32, 64), (33, 50, 67), (131, 97, 101)

Trials = Iterator[tuple[np.ndarray, np.ndarray]]  # what a routine gave, and what it should have


def _noise(rows: int, columns: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).uniform(-1, 1, (rows, columns))


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ik,kj->ij", a, b)  # `@` would ask NumPy's own copy of OpenBLAS


def _stored(x: np.ndarray, gap: int = 0) -> np.ndarray:
    """In float32, with `gap` unused values after each row."""
    buffer = np.zeros((len(x), x.shape[1] + gap), np.float32)
    buffer[:, : x.shape[1]] = x
    return buffer[:, : x.shape[1]]


def _operand(x: np.ndarray) -> tuple[ctypes.c_void_p, int]:
    return ctypes.c_void_p(x.ctypes.data), x.strides[0] // x.itemsize


def _sgemm(blas: ctypes.CDLL) -> Trials:
    for m, n, k in _SHAPES:
        a, b, c = _noise(m, k, 0), _noise(k, n, 1), _noise(m, n, 2)
        product, forms = _product(a, b), (_AS_IS, _TRANSPOSED)
        for form_a, form_b, gap, (alpha, beta) in itertools.product(
            forms, forms, (0, 3), ((1, 0), (0.5, 1))
        ):
            left = _stored(a if form_a == _AS_IS else a.T, gap)
            right = _stored(b if form_b == _AS_IS else b.T, gap)
            out = _stored(c, gap)
            blas.scipy_cblas_sgemm(
                *(_ROW_MAJOR, form_a, form_b, m, n, k, ctypes.c_float(alpha)),
                *(*_operand(left), *_operand(right), ctypes.c_float(beta), *_operand(out)),
            )
            yield out, alpha * product + beta * c


def _ssyrk(blas: ctypes.CDLL) -> Trials:
    for (k, n, _), gap in itertools.product(_SHAPES, (0, 3)):
        x, out = _stored(_noise(k, n, 0), gap), _stored(_noise(n, n, 1), gap)
        blas.scipy_cblas_ssyrk(
            *(_ROW_MAJOR, _UPPER, _TRANSPOSED, n, k, ctypes.c_float(1)),
            *(*_operand(x), ctypes.c_float(0), *_operand(out)),
        )
        yield np.triu(out), np.triu(_product(x.T, x))


def _factorizations(blas: ctypes.CDLL) -> Trials:
    """LAPACK reads by columns, so its upper triangle is the lower one here."""
    for size in 7, 150:
        lower = np.eye(size) + np.tril(_noise(size, size, 0)) / size**0.5 / 2
        square = _product(lower, lower.T)
        n, info = ctypes.byref(ctypes.c_int(size)), ctypes.byref(ctypes.c_int())
        for side, triangle, factor in (b"U", np.tril, lower), (b"L", np.triu, lower.T):
            factored, inverse = _stored(square), _stored(factor)
            blas.scipy_spotrf_(side, n, _operand(factored)[0], n, info)
            yield triangle(factored), factor
            blas.scipy_strtri_(side, b"N", n, _operand(inverse)[0], n, info)
            yield _product(inverse, factor), np.eye(size)


def wrong_routine(blas: ctypes.CDLL) -> str | None:
    for name, trials in ("sgemm", _sgemm), ("ssyrk", _ssyrk), ("LAPACK", _factorizations):
        if not all(np.abs(found - wanted).max() < 1e-3 for found, wanted in trials(blas)):
            return name
    return None


def _opened(path: Path) -> ctypes.CDLL:
    blas = ctypes.CDLL(str(path))
    blas.scipy_openblas_set_num_threads(1)  # the kernels' pool does the threading
    return blas


def _reopened(blas: ctypes.CDLL, path: Path, core: str) -> ctypes.CDLL:
    """OpenBLAS reads its variable only as it is loaded."""
    _ctypes.dlclose(blas._handle)
    os.environ[_CORE_VARIABLE] = core
    try:
        return _opened(path)
    finally:
        del os.environ[_CORE_VARIABLE]


def load() -> ctypes.CDLL:
    """With its code for this processor if that is right, and else with its plainest."""
    # Importing the package would load it globally, where it would take over SciPy's own copy.
    spec = importlib.util.find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        raise OSError("OpenBLAS is missing; run `pip install scipy-openblas32`")
    path = Path(spec.origin).parent / "lib/libscipy_openblas.so"
    blas, plain = _opened(path), _PLAIN_CORES.get(platform.machine())
    wrong = wrong_routine(blas)
    if wrong and plain and _CORE_VARIABLE not in os.environ:
        wrong = wrong_routine(blas := _reopened(blas, path, plain))
    if wrong:
        raise OSError(
            f"OpenBLAS's {wrong} is wrong on this processor; run `pip install -U scipy-openblas32`"
        )
    return blas
