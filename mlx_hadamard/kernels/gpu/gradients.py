"""A GPU inside `mx.grad`: packed matrices are unpacked by a kernel, once in each direction.

On CUDA, MLX would compile its quantized matmul for minutes, for each number of bits and each
direction. On Metal that serves, but MLX's operations would keep 32 bytes for each trellis weight.
"""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from .. import reference
from ..operands import Matrix, Prologue, Rotation, affine_matrix
from ..tracing import derived, finished_experts, trained_ranges, with_output_scales
from . import backend as gpu
from .jit import is_cuda


def linear(
    x: mx.array,
    matrix: Matrix,
    before: Prologue = None,
    rotation: Rotation | None = None,
    residual: mx.array | None = None,
) -> mx.array | None:
    if (scheme := matrix.scheme) is None or not (is_cuda() or matrix.trellis):
        return None
    x = reference.transform(x, before, rotation, scheme=matrix.input_scheme)
    ranges = trained_ranges(matrix)

    def backward(dy: mx.array) -> Any:
        # Tied to dy, or MLX would unpack every layer before the first is needed.
        weight = mx.depends(matrix.weight, dy)
        dx = dy @ gpu.unpacked(replace(matrix, weight=weight), dy.dtype)
        if not ranges:
            return dx
        scales = ranges[0]
        unit = affine_matrix(scheme, weight, mx.ones_like(scales), mx.zeros_like(scales))
        d_weight = (dy.flatten(0, -2).T @ x.flatten(0, -2)).astype(mx.float32)
        parts = d_weight * gpu.unpacked(unit, dy.dtype), d_weight
        sums = [part.reshape(*scales.shape, -1).sum(axis=-1).astype(scales.dtype) for part in parts]
        return mx.depends(dx, sums), *sums

    y = derived(x @ gpu.unpacked(matrix, x.dtype).T, (x, *ranges), backward)
    y = with_output_scales(y, matrix)
    y = y if matrix.bias is None else y + matrix.bias
    return y if residual is None else y + residual


def expert_linear(
    x: mx.array, indices: mx.array, stack: Matrix, rotation: Rotation | None, ordered: bool
) -> mx.array | None:
    if not stack.trellis:
        return None
    x = reference.transform(x, rotation=rotation, scheme=stack.input_scheme)
    x = mx.broadcast_to(x, (*mx.broadcast_shapes(x.shape[:-2], indices.shape), *x.shape[-2:]))
    chosen: dict[str, Any] = {"rhs_indices": indices, "sorted_indices": ordered}

    def backward(dy: mx.array) -> mx.array:
        weight = mx.depends(stack.weight, dy)
        return mx.gather_mm(dy, gpu.unpacked(replace(stack, weight=weight), dy.dtype), **chosen)

    y = mx.gather_mm(x, gpu.unpacked(stack, x.dtype).swapaxes(1, 2), **chosen)
    return finished_experts(derived(y, (x,), backward), indices, stack)
