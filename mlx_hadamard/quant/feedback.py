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

from dataclasses import dataclass, field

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


@dataclass(frozen=True)
class _Rounding:
    weight: mx.array  # with its columns in the factor's order
    factor: Factor | None
    scheme: Scheme
    dtype: mx.Dtype
    codes: list[mx.array] = field(default_factory=list)  # of each group that is done
    ranges: list[Tensors] = field(default_factory=list)

    def _one_group(self, start: int, carried: mx.array) -> mx.array:
        factor, size = self.factor, self.scheme.group_size
        span = slice(start, start + size)
        columns = Columns(
            weight=self.weight[:, span],
            carried=carried,
            feedback=factor.feedback[span, span] if factor else mx.eye(size),
            pivots=factor.pivots[span] if factor else mx.ones(size),
        )
        rounded = codec_of(self.scheme).round(columns, self.dtype)
        self.codes.append(rounded.codes)
        self.ranges.append(rounded.ranges)
        mx.async_eval(rounded.codes, rounded.ranges)  # or every group's candidates would be held
        return rounded.errors

    def columns(self, start: int, carried: mx.array) -> mx.array:
        """Round as many columns as `carried` has, halving them down to groups. Gives the errors."""
        count, size = carried.shape[1], self.scheme.group_size
        if count == size:
            return self._one_group(start, carried)
        half = count // size // 2 * size
        early, later = self.columns(start, carried[:, :half]), carried[:, half:]
        if self.factor:
            middle = start + half
            later += early @ self.factor.feedback[start:middle, middle : start + count]
        return mx.concatenate([early, self.columns(start + half, later)], axis=1)


def _quantize_rows(
    weight: mx.array, factor: Factor | None, scheme: Scheme, dtype: mx.Dtype
) -> Matrix:
    weight, size = weight.astype(mx.float32), scheme.group_size
    done = _Rounding(weight[:, factor.order] if factor else weight, factor, scheme, dtype)
    done.columns(0, mx.zeros_like(weight))
    codes = mx.concatenate(done.codes, axis=1)
    ranges = {k: mx.concatenate([group[k] for group in done.ranges], 1) for k in done.ranges[0]}
    if factor is not None:
        back = mx.argsort(factor.order)
        codes, ranges = codes[:, back], {k: x[:, back[::size] // size] for k, x in ranges.items()}
    matrix = codec_of(scheme).pack(codes, ranges, dtype)
    mx.eval(matrix.tensors)
    return matrix


def _joined(pieces: list[Matrix]) -> Matrix:
    if len(pieces) > 1:
        mx.clear_cache()  # the copy is a tall matrix's peak, and no kept buffer is of its size
    joined = stack(pieces)
    assert joined is not None
    mx.eval(joined.tensors)  # which frees the pieces
    return joined


def rows_at_once(width: int) -> int:
    times = 16 if kernels.on_cuda() else 4 if kernels.on_metal() else 1
    return kernels.rows_per_dispatch(max(times * _SLICE // width, 1), max(width // 2, 1) ** 2)


def quantize(
    weight: Tensor,
    factor: Factor | None,
    scheme: Scheme,
    dtype: mx.Dtype,
    *,
    use: Use | None = None,
    ranks: Ranks = ONE_RANK,
) -> Matrix:
    """Pack `weight` by `scheme`. The `ranks` share its rows.

    The factor must be for the scheme's group size. Without one, no error is fed forward.
    """
    arranged = codec_of(scheme).arranged(weight, use or Use(weight.shape))
    unit, width = arranged.unit, weight.shape[1]
    step = max(rows_at_once(width) // unit, 1) * unit

    def solved(run: range) -> Matrix:
        sharing = ranks if len(run) // unit >= ranks.size else ONE_RANK
        share = sharing.share(len(run) // unit)
        own = run[share.start * unit : share.stop * unit]
        pieces = (arranged.piece(own[at : at + step]) for at in range(0, len(own), step))
        joined = _joined([_quantize_rows(rows, factor, its, dtype) for rows, its in pieces])
        return joined.with_tensors({k: sharing.joined(x) for k, x in joined.tensors.items()})

    return arranged.finish(_joined(list(map(solved, arranged.runs))))
