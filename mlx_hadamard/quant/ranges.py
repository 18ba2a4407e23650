"""The scales and biases that the solver tries for a group.

Which range rounds a group best is partly luck, so many are tried, each with the error feedback
that it would really get. All are float32 values that the stored format holds exactly, so the codes
are chosen for the grid that a runtime will see.
"""

import mlx.core as mx
import numpy as np

from ..kernels import Grid, nearest_minifloat
from ..kernels.operands import E4M3, Minifloat

_CANDIDATES = 64
# The powers of the plastic number's inverse spread points evenly over a square.
_SPREAD = (np.arange(_CANDIDATES) + 0.5) * np.array([[0.7548776662], [0.5698402910]]) % 1
# The top levels of a 4-bit float are 4 and 6, so a scale that puts the peak near 4 is often best.
_NVFP4_FACTORS = (0.84, 0.92, 1, 1.09, 1.19, 1.3, 1.41, 1.54)


def _affine(target: mx.array, bits: int, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    steps = 2**bits - 1
    # Each end of the range gives up at most about a step. It may also grow, by as much as storing
    # the scale could shrink it.
    least, most = -0.1 - steps * mx.finfo(dtype).eps / 2, 1.2 if bits == 2 else 1.0
    clips = least + (most - least) * _SPREAD
    clips[:, 0] = 0
    below, above = clips
    low = target.min(axis=-1, keepdims=True)
    scales = (target.max(axis=-1, keepdims=True) - low) * mx.array(1 / (steps + below + above))
    biases = low + mx.array(below) * scales
    return scales.astype(dtype).astype(mx.float32), biases.astype(dtype).astype(mx.float32)


def _floating(target: mx.array, mode: str, kind: Minifloat) -> mx.array:
    exact = mx.abs(target).max(axis=-1, keepdims=True) / kind.largest
    if mode == "nvfp4":
        return nearest_minifloat(mx.maximum(exact * mx.array(_NVFP4_FACTORS), 2.0**-9), E4M3)
    below = (mx.maximum(exact, 2.0**-100).view(mx.int32) & 0x7F800000).view(mx.float32)
    return below * mx.array([1.0, 2.0])


def candidate_ranges(target: mx.array, grid: Grid, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """Scales and biases, (rows, candidates), for one group of each row.

    `dtype` is the stored format of the affine mode.
    """
    if grid.minifloat is None:
        return _affine(target, grid.bits, dtype)
    scales = _floating(target, grid.mode, grid.minifloat)
    return scales, mx.zeros_like(scales)
