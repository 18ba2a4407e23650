"""The transform of a layer's input, and the rounding of activations."""

import functools
import math

import mlx.core as mx


@functools.partial(mx.compile, shapeless=True)
def scaled(x: mx.array, multiplier: mx.array) -> mx.array:
    return x.astype(mx.float32) * multiplier


def rotate(x: mx.array, multiplier: mx.array, block: int, transposed: bool = False) -> mx.array:
    """`(x * multiplier) @ H`, or `(x @ H) * multiplier`. H has orthonormal Sylvester blocks."""
    # `block` must be a power of two that divides the width, or MLX may corrupt memory.
    if block == 1 or x.size == 0:
        return scaled(x, multiplier).astype(x.dtype)
    y = x.astype(mx.float32) if transposed else scaled(x, multiplier)
    y = mx.hadamard_transform(mx.unflatten(y, -1, (-1, block)), scale=1 / math.sqrt(block))
    y = y.flatten(-2)
    return (scaled(y, multiplier) if transposed else y).astype(x.dtype)


def activation_steps(bits: int) -> tuple[float, float]:
    """The largest level of a rounded activation, and the steps from zero to its group's peak."""
    return (7.0, 7.35) if bits == 4 else (127.0, 127.0)


def round_activations(x: mx.array, bits: int, group_size: int, mode: str) -> mx.array:
    """Round each group to whole multiples of its own step, or to one of MLX's float formats."""
    if x.size == 0:
        return x
    if mode != "affine":
        codes, scales, *_ = mx.quantize(x.reshape(-1, x.shape[-1]), mode=mode)
        return mx.dequantize(codes, scales, mode=mode, dtype=x.dtype).reshape(x.shape)
    largest, steps = activation_steps(bits)
    groups = mx.unflatten(x.astype(mx.float32), -1, (-1, group_size))
    step = mx.maximum(mx.abs(groups).max(axis=-1, keepdims=True), 1e-30) / steps
    rounded = mx.clip(mx.round(groups / step), -largest, largest) * step
    return (groups + mx.stop_gradient(rounded - groups)).flatten(-2).astype(x.dtype)
