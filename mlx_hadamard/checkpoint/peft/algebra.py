"""The sums of LoRA (arXiv:2106.09685) and DoRA (arXiv:2402.09353). They are lazy, in float32."""

import mlx.core as mx

from ... import kernels
from ...kernels.reference import exact_matmul

_VALUES_AT_ONCE = 1 << 24


def merged_dtype(stored: mx.array) -> mx.Dtype:
    """A matrix stays as exact as it will be computed with: bfloat16 rounds small updates away."""
    return kernels.compute_dtype(stored.dtype) if stored.ndim > 1 else stored.dtype


def plus_product(weight: mx.array, left: mx.array, right: mx.array) -> mx.array:
    """`weight + left @ right`, for a matrix or a stack of them.

    It goes in pieces, since an embedding or a layer's experts take gigabytes in float32.
    """
    step = max(_VALUES_AT_ONCE * len(weight) // weight.size, 1)
    pieces = []
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        product = exact_matmul(left[rows], right[rows] if weight.ndim == 3 else right)
        pieces.append((weight[rows] + product).astype(merged_dtype(weight)))
    return mx.concatenate(pieces)


def with_magnitudes(
    weight: mx.array, left: mx.array, right: mx.array, magnitudes: mx.array, inputs_axis: int
) -> mx.array:
    """The same sum, with each output's vector of weights scaled to its magnitude."""
    total = weight + exact_matmul(left, right)
    norms = mx.linalg.norm(total, axis=inputs_axis, keepdims=True)
    return (total * (magnitudes.reshape(norms.shape) / norms)).astype(merged_dtype(weight))
