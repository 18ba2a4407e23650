"""Chooses each group's scale and bias."""

import mlx.core as mx

from .. import kernels
from ..kernels import Grid, nearest_minifloat
from ..kernels.operands import E4M3, Minifloat

# How many steps of the grid each end of the range gives up, as (low end, high end).
_CLIPS = ((0, 0), (0.3, 0.3), (0.6, 0.6), (1.0, 1.0), (0.7, 0), (0, 0.7))
_REFITS = 2

Choice = tuple[mx.array, mx.array, mx.array]  # error, scales, biases: each (rows, groups)


def _better(a: Choice | None, b: Choice) -> Choice:
    if a is None:
        return b
    wins = b[0] < a[0]
    error, scales, biases = (mx.where(wins, new, old) for old, new in zip(a, b, strict=True))
    return error, scales, biases


def _refit(
    weight: mx.array, importance: mx.array, scales: mx.array, biases: mx.array, grid: Grid
) -> Choice:
    """Round on the given grids, then fit scale and bias to those levels by least squares."""
    ee, e, eq, q, qq = kernels.rounding_moments(weight, importance, scales, biases, grid)
    total = importance.reshape(-1, grid.group_size).sum(axis=-1)
    spread, slope = qq - q * q / total, eq - e * q / total
    stretch = mx.where(spread > 1e-4 * total, slope / spread, 0)
    error = ee - e * e / total - stretch * slope
    return error, scales + stretch, biases + (e - stretch * q) / total


def _affine(
    weight: mx.array, importance: mx.array, grid: Grid, dtype: mx.Dtype
) -> tuple[mx.array, mx.array]:
    groups = mx.unflatten(weight, -1, (-1, grid.group_size))
    low, high = groups.min(axis=-1), groups.max(axis=-1)
    best = None
    for below, above in _CLIPS:
        step = (high - low) / (2**grid.bits - 1 + below + above)
        best = _better(best, _refit(weight, importance, step, low + below * step, grid))
    assert best is not None
    _, scales, biases = best
    for _ in range(_REFITS):
        _, scales, biases = _refit(weight, importance, scales, biases, grid)
    # Round the scale first, and move the bias so that the middle of the grid stays in place.
    stored = scales.astype(dtype).astype(mx.float32)
    biases = biases + (scales - stored) * (2**grid.bits - 1) / 2
    return stored, biases.astype(dtype).astype(mx.float32)


def _floating(
    weight: mx.array, importance: mx.array, grid: Grid, kind: Minifloat
) -> tuple[mx.array, mx.array]:
    peak = mx.abs(mx.unflatten(weight, -1, (-1, grid.group_size))).max(axis=-1)
    exact, zero = peak / kind.largest, mx.zeros_like(peak)
    if grid.mode == "nvfp4":
        # The top levels are 4 and 6, so a scale that puts the peak near 4 is often the best.
        factors = (0.84, 0.92, 1, 1.09, 1.19, 1.3, 1.41, 1.54)
        candidates = [nearest_minifloat(mx.maximum(exact * f, 2.0**-9), E4M3) for f in factors]
    else:
        below = (mx.maximum(exact, 2.0**-100).view(mx.int32) & 0x7F800000).view(mx.float32)
        candidates = [below, below * 2]
    best = None
    for scales in candidates:
        error = kernels.rounding_moments(weight, importance, scales, zero, grid)[0]
        best = _better(best, (error, scales, zero))
    assert best is not None
    return best[1], zero


def choose_ranges(
    weight: mx.array, importance: mx.array, grid: Grid, dtype: mx.Dtype
) -> tuple[mx.array, mx.array]:
    """Scales and biases, (rows, groups), that minimize the rounding error weighted by column.

    They are float32 values that the stored format holds exactly, so the codes are chosen for the
    grid that a runtime will see. `dtype` is the stored format of the affine mode.
    """
    if grid.minifloat is None:
        return _affine(weight, importance, grid, dtype)
    return _floating(weight, importance, grid, grid.minifloat)
