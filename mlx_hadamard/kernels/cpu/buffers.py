"""Hands MLX arrays to C through the buffer protocol. Nothing is copied out, or back in."""

import copy
import ctypes
import functools
import math

import mlx.core as mx
import numpy as np

# Below this size, NumPy makes an array sooner than MLX's scheduler answers.
_SMALL = 1 << 17
_NUMPY = {mx.float32: np.float32, mx.int32: np.int32, mx.uint32: np.uint32, mx.bool_: np.bool_}


def address(x: mx.array) -> int:
    """Where an evaluated, row-contiguous array starts. Other layouts raise TypeError."""
    return ctypes.addressof(ctypes.c_char.from_buffer(x))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=64)
def _blank(shape: tuple[int, ...], dtype: mx.Dtype) -> np.ndarray:
    return np.zeros(shape, _NUMPY[dtype])


def output(shape: tuple[int, ...], dtype: mx.Dtype = mx.float32) -> tuple[mx.array, int]:
    """A new array of zeros for a kernel to fill, and its address."""
    if math.prod(shape) < _SMALL:
        y = mx.array(_blank(shape, dtype))
    else:
        y = mx.contiguous(mx.zeros(shape, dtype))
        mx.eval(y)
    return y, address(y)


class Pins:
    """Gives the addresses of arrays, and keeps their memory alive for as long as it lives."""

    def __init__(self) -> None:
        self._held: list[object] = []

    def __call__(self, x: mx.array | None, dtype: mx.Dtype | None = mx.float32) -> int | None:
        """The address of `x` as a row-contiguous array of `dtype`, or of its own if None."""
        if x is None:
            return None
        if dtype is not None and x.dtype != dtype:
            x = x.astype(dtype)
        mx.eval(x)  # an error inside the buffer protocol would abort the process
        try:
            start = address(x)
        except TypeError:
            x = mx.contiguous(x)
            mx.eval(x)
            start = address(x)
        self._held.append(x)
        return start

    def detach(self) -> None:
        """Outlive the call: assigning into a held array would swap its buffer away."""
        self._held = [copy.copy(x) for x in self._held]

    def strided(self, x: mx.array) -> tuple[int, int, int, int]:
        """The address of an evaluated array of four axes, and its first strides in bytes."""
        view = np.asarray(x)
        packed_rows = view.shape[3] * view.itemsize
        # A mask may repeat a row. BLAS needs the rows of keys and values to lie apart.
        overlapping = view.dtype != np.bool_ and view.shape[2] > 1 and view.strides[2] < packed_rows
        if view.strides[3] != view.itemsize or overlapping or min(view.strides) < 0:
            view = np.array(view, order="C")
        self._held.append(view)
        batch, head, row, _ = view.strides
        return view.ctypes.data, batch, head, row if view.shape[2] > 1 else packed_rows
