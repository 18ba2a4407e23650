"""How fast this device does each kind of work in a conversion, timed on small arrays."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ... import kernels
from ...kernels import Matrix, Scheme
from ...quant.codecs.protocol import MatrixInfo
from ...quant.codecs.registry import codec_of
from ...quant.factors import factorize
from ...quant.feedback import quantize

_WIDTH, _SOLVED_WIDTH = 1024, 128
_FACTORED_WIDTHS = 512, 1024, 2048, 4096
_CALLS_IN_A_ROW = 32
_LEAST_ROWS, _MOST_ROWS = 64, 1 << 16
_LONG_ENOUGH = 0.01  # seconds


class Rate(NamedTuple):
    """In seconds."""

    each_call: float
    each_value: float


def _noise(rows: int, width: int, dtype: mx.Dtype = mx.float32) -> mx.array:
    block = np.random.default_rng(0).standard_normal((_LEAST_ROWS, width), np.float32)
    x = mx.tile(mx.array(block).astype(dtype), (rows // _LEAST_ROWS, 1))
    mx.eval(x)
    return x


def _seconds(work: Callable[[], object]) -> float:
    """The first run may compile a kernel, or touch fresh memory."""

    def once() -> float:
        began = time.perf_counter()
        mx.eval(work())
        return time.perf_counter() - began

    return min(once(), once())


def _rate(width: int, dtype: mx.Dtype, work: Callable[[mx.array], object]) -> Rate:
    """`work` gets ever more rows, until they are what takes its time. A GPU needs very many."""
    rows = _LEAST_ROWS
    first = last = _seconds(functools.partial(work, _noise(rows, width, dtype)))
    while rows < _MOST_ROWS and last < max(3 * first, _LONG_ENOUGH):
        rows *= 4
        last = _seconds(functools.partial(work, _noise(rows, width, dtype)))
    each = max(last - first, last / 4) / (rows - _LEAST_ROWS)
    return Rate(max(first - each * _LEAST_ROWS, 0), each / width)


@functools.cache
def multiplying(stored: mx.Dtype) -> float:
    """For each multiplication of a matmul on many tokens."""
    matrix = Matrix(_noise(2 * _WIDTH, _WIDTH, stored))
    found = _rate(_WIDTH, kernels.compute_dtype(stored), lambda x: kernels.linear(x, matrix))
    return found.each_value / (2 * _WIDTH)


@functools.cache
def streaming(stored: mx.Dtype) -> Rate:
    """For the weights of a matmul on one token, which waits for memory. Calls wait for nothing."""
    x = _noise(_LEAST_ROWS, _WIDTH, kernels.compute_dtype(stored))[:1]
    small = Matrix(_noise(_LEAST_ROWS, _WIDTH, stored))
    calls = _seconds(lambda: [kernels.linear(x, small) for _ in range(_CALLS_IN_A_ROW)])
    found = _rate(_WIDTH, stored, lambda weight: kernels.linear(x, Matrix(weight)))
    return Rate(calls / _CALLS_IN_A_ROW, found.each_value)


@functools.cache
def passing(stored: mx.Dtype) -> float:
    """For each value that is widened, squared and summed, as many small steps do."""
    return _rate(_WIDTH, stored, lambda x: mx.square(x.astype(mx.float32)).sum(axis=1)).each_value


@functools.cache
def rounding_plainly(stored: mx.Dtype) -> float:
    return _rate(_WIDTH, stored, mx.quantize).each_value


@functools.cache
def factoring() -> float:
    """For each entry of a Hessian that is too small for its cube to count."""
    for width in _FACTORED_WIDTHS:
        seconds = _seconds(functools.partial(factorize, mx.eye(width), 64))
        if seconds > _LONG_ENOUGH:
            break
    return seconds / width**2


@functools.cache
def solving(asked: Scheme, effort: str, dtype: mx.Dtype) -> Rate:
    """A call is one column."""
    factor = factorize(mx.eye(_SOLVED_WIDTH), asked.group_size)

    def solve(weight: mx.array) -> object:
        info = MatrixInfo(weight.shape, effort=effort)
        scheme = codec_of(asked).fitted(info)
        assert scheme is not None
        return quantize(weight, factor, scheme, dtype, info=info).tensors

    found = _rate(_SOLVED_WIDTH, mx.float32, solve)
    return Rate(found.each_call / _SOLVED_WIDTH, found.each_value)
