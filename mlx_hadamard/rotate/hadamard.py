"""The block-wise Hadamard transform, for any width."""

import mlx.core as mx

from .. import kernels
from ..errors import InputError

DEFAULT_BLOCK = 64


def block_for(width: int, limit: int = DEFAULT_BLOCK) -> int:
    """The largest power of two that divides `width`, up to `limit`."""
    return min(width & -width, limit) if width else 1


def hadamard_transform(
    x: mx.array, signs: mx.array | None = None, block: int | None = None, *, inverse: bool = False
) -> mx.array:
    """Multiply the last axis of `x` by `signs`, then by an orthonormal block-wise Hadamard matrix.

    The arithmetic is float32, and the result has the dtype of `x`. It works under `mx.grad`,
    `mx.vmap` and `mx.compile`.

    Args:
        x: A float32, float16 or bfloat16 array with at least one axis.
        signs: One value for each channel, usually ±1. None means all ones.
        block: A power of two that divides the width. By default the largest such, up to 64.
        inverse: Undo the transform that has the same `signs` and `block`.
    """
    if x.ndim == 0 or x.dtype not in (mx.float32, mx.float16, mx.bfloat16):
        raise InputError(
            "x must be a float32, float16 or bfloat16 array with at least one axis, "
            f"not {x.dtype} of shape {x.shape}."
        )
    width = x.shape[-1]
    block = block_for(width) if block is None else block
    if block < 1 or block & (block - 1) or width % block:
        raise InputError(
            f"block must be a power of two that divides the width {width}, "
            f"such as {block_for(width)}, not {block}."
        )
    if signs is not None and signs.shape != (width,):
        raise InputError(f"signs must have the shape ({width},), not {signs.shape}.")
    multiplier = mx.ones((width,)) if signs is None else signs.astype(mx.float32)
    rotation = kernels.Rotation(1 / multiplier if inverse else multiplier, block)
    return kernels.transform(x, None, rotation, inverse)
