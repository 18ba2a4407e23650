"""Rounds a matrix so that its outputs, not its entries, stay close: GPTQ, in its LDL form.

For rounding errors E = W - Ŵ, the output error is tr(E H Eᵀ), where H is the second moment of the
inputs. Write H = U D Uᵀ with U unit upper triangular. Then the error is Σ_k D_k ‖(E U)_k‖², and

    (E U)_k = (W_k + Σ_{j<k} U_jk E_j) - Ŵ_k.

So column k rounds the bracket, its weights plus the errors fed forward from earlier columns, and
its own error costs D_k. This takes one Cholesky factorization and no inverse.
"""

from dataclasses import dataclass

import mlx.core as mx

from .. import kernels
from ..kernels import Grid, Matrix
from ..kernels.operands import E4M3
from .packing import level_codes, minifloat_codes, pack, power_of_two_codes
from .ranges import choose_ranges

DAMPING = 0.05
_SWEEP_COLUMNS = 64
# Rows are independent, so a tall matrix is solved in slices of this many weights.
_SLICE = 1 << 26


@dataclass(frozen=True)
class Factor:
    """H = U D Uᵀ, with the columns in the order in which they are rounded."""

    order: mx.array
    feedback: mx.array  # U
    pivots: mx.array  # D


def factorize(hessian: mx.array, damping: float = DAMPING) -> Factor | None:
    """Factor H with `damping` times its mean diagonal added. None if H says nothing."""
    diagonal = mx.diagonal(hessian)
    mean = diagonal.mean().item()
    if not isinstance(mean, float) or not 0 < mean < float("inf"):
        return None
    rising = mx.argsort(diagonal)
    hessian = hessian[rising][:, rising] / mean
    stream = None if mx.cuda.is_available() else mx.cpu  # Metal has no Cholesky
    while damping < 1e3:
        damped = hessian + damping * mx.eye(len(rising))
        lower = mx.linalg.cholesky(damped, stream=stream)
        # MLX returns finite nonsense for a matrix that is not positive definite.
        residual = mx.abs(mx.square(lower).sum(axis=1) / mx.diagonal(damped) - 1).max()
        if ((residual < 1e-2) & (mx.diagonal(lower).min() > 0)).item():
            # Read backwards, a lower factor is an upper one, and the largest inputs come first.
            upper, root = lower[::-1, ::-1], mx.diagonal(lower)[::-1]
            return Factor(rising[::-1], mx.contiguous(upper / root), mx.square(root))
        damping *= 10
    return None


def _round_with_feedback(
    weight: mx.array, factor: Factor, scales: mx.array, biases: mx.array, grid: Grid
) -> mx.array:
    columns = mx.contiguous(weight.T)[factor.order]  # (columns, rows)
    groups = (factor.order // grid.group_size).astype(mx.int32)
    scales, biases = mx.contiguous(scales.T), mx.contiguous(biases.T)
    codes = []

    def solve(start: int, carried: mx.array) -> mx.array:
        """The errors of the columns from `start` on, halved until they fit the kernel."""
        count = len(carried)
        span = slice(start, start + count)
        if count <= _SWEEP_COLUMNS:
            feedback = factor.feedback[span, span]
            levels, errors = kernels.sweep(
                columns[span], carried, feedback, groups[span], scales, biases, grid
            )
            codes.append(level_codes(levels, grid))
            return errors
        half = -(-count // (2 * _SWEEP_COLUMNS)) * _SWEEP_COLUMNS
        early = solve(start, carried[:half])
        across = factor.feedback[start : start + half, start + half : start + count]
        late = solve(start + half, carried[half:] + across.T @ early)
        return mx.concatenate([early, late])

    solve(0, mx.zeros_like(columns))
    return mx.concatenate(codes)[mx.argsort(factor.order)].T


def _round_to_nearest(weight: mx.array, scales: mx.array, biases: mx.array, grid: Grid) -> mx.array:
    groups = mx.unflatten(weight, -1, (-1, grid.group_size))
    levels = kernels.nearest_level(groups, scales[..., None], biases[..., None], grid)
    return level_codes(levels.flatten(-2), grid)


def _quantize_rows(
    weight: mx.array, factor: Factor | None, grid: Grid, dtype: mx.Dtype
) -> list[mx.array]:
    weight = weight.astype(mx.float32)
    if factor is None:
        scales, biases = choose_ranges(weight, mx.ones(weight.shape[1]), grid, dtype)
        codes = _round_to_nearest(weight, scales, biases, grid)
    else:
        scales, biases = choose_ranges(weight, factor.pivots[mx.argsort(factor.order)], grid, dtype)
        codes = _round_with_feedback(weight, factor, scales, biases, grid)
    if grid.mode == "affine":
        stored = [scales.astype(dtype), biases.astype(dtype)]
    elif grid.mode == "nvfp4":
        stored = [minifloat_codes(scales, E4M3, 8)]
    else:
        stored = [power_of_two_codes(scales)]
    parts = [pack(codes, grid.bits), *stored]
    mx.eval(parts)
    return parts


def quantize(weight: mx.array, factor: Factor | None, grid: Grid, dtype: mx.Dtype) -> Matrix:
    """Pack `weight` on `grid`. Without a factor, each weight goes to its nearest level."""
    rows, width = weight.shape
    step = max(_SLICE // width, 1)
    slices = [
        _quantize_rows(weight[i : i + step], factor, grid, dtype) for i in range(0, rows, step)
    ]
    packed, scales, *biases = (mx.concatenate(list(part)) for part in zip(*slices, strict=True))
    return Matrix(packed, None, grid, scales, biases[0] if biases else None)
