"""The solver's rounding of one group of columns to levels, in plain MLX."""

import math

import mlx.core as mx

from .operands import Minifloat, Scheme


def first_columns(weight: mx.array, feedback: mx.array) -> mx.array:
    """For each row, where its own matrix starts in `feedback`."""
    rows, columns = weight.shape
    return mx.arange(rows) // (rows * columns // len(feedback)) * columns


def nearest_minifloat(x: mx.array, kind: Minifloat) -> mx.array:
    """The value of `kind` that is closest to each float32 in `x`."""
    magnitude = mx.minimum(mx.abs(x), kind.largest)
    binade = mx.maximum(magnitude, kind.smallest_normal).view(mx.int32) & 0x7F800000
    step = binade.view(mx.float32) * math.ldexp(1, -kind.mantissa_bits)
    return mx.sign(x) * mx.round(magnitude / step) * step


def nearest_level(x: mx.array, scale: mx.array, bias: mx.array, scheme: Scheme) -> mx.array:
    """The level of `scheme` whose value is closest to each of `x`."""
    position = (x - bias) * mx.where(scale == 0, 0, 1 / scale)
    if scheme.minifloat is not None:
        return nearest_minifloat(position, scheme.minifloat)
    return mx.clip(mx.round(position), 0, 2**scheme.bits - 1)


def sweep(
    weight: mx.array,
    carried: mx.array,
    feedback: mx.array,
    pivots: mx.array,
    scales: mx.array,
    biases: mx.array,
    scheme: Scheme,
) -> tuple[mx.array, mx.array, mx.array]:
    """Round one group of each row on each of several ranges, and keep the one that costs least.

    `weight` and `carried` are (rows, columns), and `scales` and `biases` (rows, candidates).
    Column k rounds the target `weight[k] + carried[k] + Σ_{j<k} feedback[j, k] * error[j]`, where
    an error is a weight less its rounded value. That costs `pivots[k] * (target - rounded)²`.
    Returns the levels, the errors, and for each row the first of its cheapest candidates.

    The rows may be those of several matrices of one height, one below the other. Then `feedback`
    and `pivots` have those of each, likewise.
    """
    first = first_columns(weight, feedback)[:, None]
    target = (weight + carried)[:, None]  # (rows, candidates, columns)
    levels, cost = [], mx.zeros_like(scales)
    for k in range(weight.shape[1]):
        levels.append(nearest_level(target[..., k], scales, biases, scheme))
        value = levels[k] * scales + biases
        cost = cost + pivots[first + k] * mx.square(target[..., k] - value)
        target = target + (weight[:, k, None] - value)[..., None] * feedback[first + k]
    rows, best = mx.arange(len(weight)), cost.argmin(axis=1).astype(mx.int32)
    chosen = mx.stack(levels, axis=-1)[rows, best]
    return chosen, weight - (chosen * scales[rows, best, None] + biases[rows, best, None]), best
