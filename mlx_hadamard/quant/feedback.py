"""Rounds a matrix so that its outputs, not its entries, stay close: GPTQ, in its LDL form.

For rounding errors E = W - Ŵ, the output error is tr(E H Eᵀ), where H is the second moment of the
inputs. Write H = U D Uᵀ with U unit upper triangular. Then the error is Σ_k D_k ‖(E U)_k‖², and

    (E U)_k = (W_k + Σ_{j<k} U_jk E_j) - Ŵ_k.

So column k rounds the bracket, its weights plus the errors fed forward from earlier columns, and
its own error costs D_k. This takes one Cholesky factorization and no inverse.

The columns of a group are rounded one after another, so each group's range is chosen when its turn
comes, by what it costs with all the feedback that it gets. That part is the codec's.

From "GPTQ" (Frantar et al., 2022). The LDL form is from "QuIP" (Chee et al., 2023).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx

from .. import kernels
from ..kernels import Matrix, Scheme
from ..ranks import ONE_RANK, Ranks
from ..rotate.rows import Tensor
from .codecs.protocol import Columns, Tensors, Use
from .codecs.registry import codec_of, stack

DAMPING = 0.001  # of the mean diagonal. It only keeps H invertible.
_CHANNEL_DAMPING = 0.05
# Rows are independent, so a tall matrix is solved in slices of this many weights. A GPU needs
# larger ones to be kept busy.
_SLICE = 1 << 22


@dataclass(frozen=True)
class Factor:
    """H = U D Uᵀ, with the columns in the order in which they are rounded."""

    order: mx.array
    feedback: mx.array  # U
    pivots: mx.array  # D
    unit: float  # H was divided by this


def channel_damping(energy: mx.array) -> mx.array:
    """What to add to the diagonal of H before it is rotated, given that diagonal.

    It is a share of each channel's own energy and of the median channel's. The mean would be
    swamped by the few channels that hold an attention sink.
    """
    return _CHANNEL_DAMPING * (energy + mx.median(energy))


def _rising_order(diagonal: mx.array, group_size: int) -> mx.array:
    """The groups by their mean, and within each its columns by their own value."""
    by_group = diagonal.reshape(-1, group_size)
    groups = mx.argsort(by_group.sum(axis=1))
    return (mx.argsort(by_group[groups], axis=1) + group_size * groups[:, None]).flatten()


def factorize(hessian: mx.array, group_size: int, damping: float = DAMPING) -> Factor | None:
    """Factor H with `damping` times its mean diagonal added. None if H says nothing."""
    diagonal = mx.diagonal(hessian)
    mean = diagonal.mean().item()
    if not isinstance(mean, float) or not 0 < mean < float("inf"):
        return None
    rising = _rising_order(diagonal, group_size)
    del diagonal  # a view, which would keep its matrix. Each of these is as large as a block.
    index = mx.arange(len(rising))
    hessian = hessian[rising][:, rising] / mean
    hessian[index, index] += damping
    stream = None if kernels.on_cuda() else mx.cpu  # Metal has no Cholesky
    while damping < 1e3:
        mx.eval(hessian)
        lower = mx.linalg.cholesky(hessian, stream=stream)
        mx.eval(lower)  # by itself: Metal ends GPU work that waits for the CPU for a few seconds
        # MLX returns finite nonsense for a matrix that is not positive definite.
        residual = mx.abs(mx.square(lower).sum(axis=1) / hessian[index, index] - 1).max()
        root = lower[index, index][::-1]
        if ((residual < 1e-2) & (root.min() > 0)).item():
            del hessian
            # Read backwards, a lower factor is an upper one, and the largest inputs come first.
            return Factor(
                rising[::-1], mx.contiguous(lower[::-1, ::-1] / root), mx.square(root), mean
            )
        hessian[index, index] += 9 * damping
        damping *= 10
    return None


def _inverse(upper: mx.array) -> mx.array:
    """Of a triangular matrix, mostly by matmuls: MLX's own inverse runs only on the CPU."""
    if len(upper) <= 128:
        inverse = mx.linalg.tri_inv(upper, upper=True, stream=mx.cpu)
        mx.eval(inverse)
        return inverse
    half = len(upper) // 2
    first, second = _inverse(upper[:half, :half]), _inverse(upper[half:, half:])
    top = mx.concatenate([first, -first @ upper[:half, half:] @ second], axis=1)
    return mx.concatenate([top, mx.pad(second, [(0, 0), (half, 0)])])


def divided(rows: mx.array, factor: Factor) -> mx.array:
    """`rows` times the inverse of the damped H."""
    inverse, ordered = _inverse(factor.feedback), rows[:, factor.order] / factor.unit
    return ((ordered @ inverse.T / factor.pivots) @ inverse)[:, mx.argsort(factor.order)]


def for_noisy_inputs(weight: mx.array, noise: mx.array, factor: Factor) -> mx.array:
    """The weights that come closest to `weight`'s outputs, from inputs with independent noise.

    `factor` is of H + N, where N holds each channel's `noise`. They are W - W N (H + N)⁻¹.
    """
    return weight - divided(weight * noise, factor)


class Factors(NamedTuple):
    """Those of several matrices, along a first axis."""

    order: mx.array
    feedback: mx.array
    pivots: mx.array


def side_by_side(factors: Sequence[Factor | None]) -> Factors | None:
    """A matrix without a factor feeds no error forward."""
    width = next((len(factor.order) for factor in factors if factor), None)
    if width is None:
        return None
    plain = Factor(mx.arange(width, dtype=mx.uint32), mx.eye(width), mx.ones(width), 1.0)
    arrays = ([getattr(x or plain, name) for x in factors] for name in Factors._fields)
    return Factors(*map(mx.stack, arrays))


@dataclass(frozen=True)
class _Rounding:
    weight: mx.array  # (matrices, rows, columns), with the columns in each factor's order
    factors: Factors | None
    scheme: Scheme
    dtype: mx.Dtype
    codes: list[mx.array] = field(default_factory=list)  # of each group that is done
    ranges: list[Tensors] = field(default_factory=list)

    def _one_group(self, start: int, carried: mx.array) -> mx.array:
        factors, size, count = self.factors, self.scheme.group_size, len(carried)
        span = slice(start, start + size)
        feedback = factors.feedback[:, span, span] if factors else mx.tile(mx.eye(size), (count, 1))
        columns = Columns(
            weight=self.weight[..., span].reshape(-1, size),
            carried=carried.reshape(-1, size),
            feedback=feedback.reshape(-1, size),
            pivots=factors.pivots[:, span].flatten() if factors else mx.ones(count * size),
        )
        rounded = codec_of(self.scheme).round(columns, self.dtype)
        self.codes.append(rounded.codes)
        self.ranges.append(rounded.ranges)
        mx.async_eval(rounded.codes, rounded.ranges)  # or every group's candidates would be held
        return rounded.errors.reshape(carried.shape)

    def columns(self, start: int, carried: mx.array) -> mx.array:
        """Round as many columns as `carried` has, halving them down to groups. Gives the errors."""
        count, size = carried.shape[-1], self.scheme.group_size
        if count == size:
            return self._one_group(start, carried)
        half = count // size // 2 * size
        early, later = self.columns(start, carried[..., :half]), carried[..., half:]
        if self.factors:
            middle = start + half
            later += early @ self.factors.feedback[:, start:middle, middle : start + count]
        return mx.concatenate([early, self.columns(start + half, later)], axis=-1)


def _reordered(x: mx.array, order: mx.array) -> mx.array:
    """The columns of each matrix in its own `order`. The matrices lie one below the other."""
    stacked = x.reshape(len(order), -1, x.shape[-1])
    return mx.take_along_axis(stacked, order[:, None], axis=2).reshape(x.shape)


def _quantize_rows(
    pieces: list[tuple[mx.array, Scheme]], factors: Factors | None, dtype: mx.Dtype
) -> list[Matrix]:
    """The same rows of each matrix."""
    weight, scheme = mx.stack([rows for rows, _ in pieces]).astype(mx.float32), pieces[0][1]
    pieces.clear()  # so that they are freed once they are in order
    weight = _reordered(weight, factors.order) if factors else weight
    done, size = _Rounding(weight, factors, scheme, dtype), scheme.group_size
    done.columns(0, mx.zeros_like(weight))
    codes = mx.concatenate(done.codes, axis=1)
    ranges = {k: mx.concatenate([group[k] for group in done.ranges], 1) for k in done.ranges[0]}
    if factors:
        codes = _reordered(codes, back := mx.argsort(factors.order, axis=1))
        ranges = {k: _reordered(x, back[:, ::size] // size) for k, x in ranges.items()}
    whole = codec_of(scheme).pack(codes, ranges, dtype)
    mx.eval(parts := {name: mx.split(x, len(weight)) for name, x in whole.tensors.items()})
    return [whole.with_tensors({k: x[at] for k, x in parts.items()}) for at in range(len(weight))]


def _joined(pieces: Sequence[Matrix]) -> Matrix:
    if len(pieces) > 1:
        mx.clear_cache()  # the copy is a tall matrix's peak, and no kept buffer is of its size
    joined = stack(pieces)
    assert joined is not None
    mx.eval(joined.tensors)  # which frees the pieces
    return joined


def rows_at_once(width: int) -> int:
    gigabytes = (kernels.gpu_memory() or 0) >> 30
    times = 16 if kernels.on_cuda() and gigabytes >= 20 else 4 if gigabytes >= 4 else 1
    return kernels.rows_per_dispatch(max(times * _SLICE // width, 1), max(width // 2, 1) ** 2)


def matrices_at_once(rows: int, width: int) -> int:
    """So many take the memory of one slice, with their factors. Rows are copied six times."""
    return max(6 * rows_at_once(width) // (6 * rows + 2 * width), 1)


def quantize_each(
    weights: Sequence[Tensor],
    factors: Factors | None,
    scheme: Scheme,
    dtype: mx.Dtype,
    *,
    use: Use | None = None,
    ranks: Ranks = ONE_RANK,
) -> list[Matrix]:
    """Pack matrices of one shape by `scheme`, side by side. The `ranks` share their rows.

    The factors must be for the scheme's group size.
    """
    arranged = [codec_of(scheme).arranged(x, use or Use(x.shape)) for x in weights]
    unit, width = arranged[0].unit, weights[0].shape[1]
    step = max(rows_at_once(width) // unit, 1) * unit

    def solved(run: range) -> Iterator[Matrix]:
        sharing = ranks if len(run) // unit >= ranks.size else ONE_RANK
        share = sharing.share(len(run) // unit)
        own = run[share.start * unit : share.stop * unit]
        spans = (own[at : at + step] for at in range(0, len(own), step))
        slices = (_quantize_rows([x.piece(at) for x in arranged], factors, dtype) for at in spans)
        for joined in [_joined(pieces) for pieces in zip(*slices, strict=True)]:
            yield joined.with_tensors({k: sharing.joined(x) for k, x in joined.tensors.items()})

    runs = zip(*map(solved, arranged[0].runs), strict=True)
    return [each.finish(_joined(its)) for each, its in zip(arranged, runs, strict=True)]


def quantize(
    weight: Tensor, factor: Factor | None, scheme: Scheme, dtype: mx.Dtype, **how: Any
) -> Matrix:
    """`quantize_each` for one matrix."""
    return quantize_each([weight], side_by_side([factor]), scheme, dtype, **how)[0]
