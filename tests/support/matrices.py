"""Seeded packed matrices."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_hadamard.kernels import Matrix, Scheme, TrellisScheme, affine_matrix
from mlx_hadamard.model_file.trellis import Run, TrellisLayout
from support.oracle import normal, wide

LOW, HIGH = (Run(1, 2, 10), Run(2, 7, 13)), (Run(1, 11, 16), Run(1, 16, 16), Run(1, 5, 12))


def coded(runs, width=96, *, mixed=True, experts=(), dtype=mx.float32, rows=170):
    rng, words = np.random.default_rng(0), sum(run.bands * run.words for run in runs)
    parts = {
        "cell_scales": normal(*experts, 3, width // 32, dtype=dtype),
        "output_scales": normal(*experts, rows, dtype=dtype),
    }
    if not mixed:
        parts["positions"] = mx.array(rng.permutation(rows), mx.uint16)
    weight = mx.array(rng.integers(0, 2**32, (*experts, words, width), np.uint32))
    scheme = TrellisScheme.of(TrellisLayout(rows, 32, runs, mixed, not mixed))
    return Matrix(weight, scheme=scheme, parts=parts)


def packed(outputs, inputs, scheme, dtype, bias=None):
    weight, scales, biases = mx.quantize(
        normal(outputs, inputs, dtype=dtype), scheme.group_size, scheme.bits
    )
    return replace(affine_matrix(scheme, weight, scales, biases), bias=bias)


def in_mxfp4(*shape):
    """A matrix or a stack, whose groups differ in size, and its values as MLX reads them."""
    sizes = mx.repeat(2 ** mx.round(2 * normal(*shape[:-1], shape[-1] // 32, seed=1)), 32, axis=-1)
    weight, scales = mx.quantize(normal(*shape) * sizes / 64, mode="mxfp4")
    matrix = Matrix(weight, scheme=Scheme(4, 32, "mxfp4"), parts={"scales": scales})
    return matrix, wide(mx.dequantize(weight, scales, mode="mxfp4"))
