"""Levels and scales in MLX's packed formats."""

import mlx.core as mx

from ..kernels import Grid
from ..kernels.operands import Minifloat


def pack(codes: mx.array, bits: int) -> mx.array:
    """uint8 codes (..., width) as a little-endian bit stream (..., width * bits / 32) of uint32."""
    # Eight codes sit in the bytes of a uint64. Close the gaps between pairs, fours, then halves.
    words = mx.contiguous(codes).view(mx.uint64)
    for step, lower in enumerate((0x00FF00FF00FF00FF, 0x0000FFFF0000FFFF, 0x00000000FFFFFFFF)):
        mask = mx.array(lower, mx.uint64)
        words = (words & mask) | ((words & ~mask) >> ((8 - bits) << step))
    stream = mx.unflatten(words.view(mx.uint8), -1, (-1, 8))[..., :bits]
    return mx.contiguous(stream.flatten(-2)).view(mx.uint32)


def minifloat_codes(levels: mx.array, kind: Minifloat, bits: int) -> mx.array:
    """The bit patterns of float32 values that `kind` holds exactly."""
    magnitude = mx.abs(levels)
    shift = 23 - kind.mantissa_bits
    first_normal = mx.array(kind.smallest_normal).view(mx.int32) >> shift
    normal = (magnitude.view(mx.int32) >> shift) - first_normal + 2**kind.mantissa_bits
    subnormal = (magnitude * (2**kind.mantissa_bits / kind.smallest_normal)).astype(mx.int32)
    codes = mx.where(magnitude < kind.smallest_normal, subnormal, normal)
    return (codes + (levels < 0) * 2 ** (bits - 1)).astype(mx.uint8)


def power_of_two_codes(scales: mx.array) -> mx.array:
    """Powers of two as E8M0, which is float32's own exponent field."""
    return (scales.view(mx.int32) >> 23).astype(mx.uint8)


def level_codes(levels: mx.array, grid: Grid) -> mx.array:
    if grid.minifloat is None:
        return levels.astype(mx.uint8)
    return minifloat_codes(levels, grid.minifloat, grid.bits)
