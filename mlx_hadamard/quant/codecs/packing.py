"""Codes as MLX stores them."""

import mlx.core as mx


def pack_bits(codes: mx.array, bits: int) -> mx.array:
    """uint8 codes (..., width) as a little-endian bit stream (..., width * bits / 32) of uint32."""
    # Eight codes sit in the bytes of a uint64. Close the gaps between pairs, fours, then halves.
    words = mx.contiguous(codes).view(mx.uint64)
    for step, lower in enumerate((0x00FF00FF00FF00FF, 0x0000FFFF0000FFFF, 0x00000000FFFFFFFF)):
        mask = mx.array(lower, mx.uint64)
        words = (words & mask) | ((words & ~mask) >> ((8 - bits) << step))
    stream = mx.unflatten(words.view(mx.uint8), -1, (-1, 8))[..., :bits]
    return mx.contiguous(stream.flatten(-2)).view(mx.uint32)
