"""H = U D Uᵀ for each of a stack of Hessians. `feedback.py` says what the solver does with it."""

from typing import NamedTuple

import mlx.core as mx

from .. import kernels

DAMPING = 0.001  # of the mean diagonal. It only keeps H invertible.
# An expert has few tokens, and those that other text routes to it are unlike them.
_CHANNEL_DAMPING, _EXPERT_DAMPING = 0.05, 0.4
_MOST_DAMPING = 1e3


class Factors(NamedTuple):
    """The first axis counts Hessians. The columns are in the order in which they are rounded."""

    order: mx.array
    feedback: mx.array  # U, by the groups of its columns: (Hessians, groups, width, group size)
    pivots: mx.array  # D
    units: mx.array  # each H was divided by this

    @property
    def upper(self) -> mx.array:
        """U as a square."""
        return self.feedback.swapaxes(1, 2).flatten(2)


def channel_damping(energy: mx.array, routed: bool = False) -> mx.array:
    """What to add to the diagonal of H before it is rotated, given that diagonal.

    It is a share of each channel's own energy and of the median channel's. The mean would be
    swamped by the few channels that hold an attention sink.
    """
    share = _EXPERT_DAMPING if routed else _CHANNEL_DAMPING
    return share * (energy + mx.median(energy, axis=-1, keepdims=True))


def diagonal_of(matrices: mx.array) -> mx.array:
    """A copy. MLX's own is a view, which would keep the matrices."""
    index = mx.arange(matrices.shape[-1])
    return matrices[..., index, index]


def plus_diagonal(matrices: mx.array, diagonal: mx.array) -> mx.array:
    index = mx.arange(matrices.shape[-1])
    return matrices.at[..., index, index].add(diagonal)


def _rising_order(diagonal: mx.array, group_size: int) -> mx.array:
    """The groups by their mean, and within each its columns by their own value."""
    by_group = mx.unflatten(diagonal, 1, (-1, group_size))
    groups = mx.argsort(by_group.sum(axis=2), axis=1)[..., None]
    within = mx.argsort(mx.take_along_axis(by_group, groups, axis=1), axis=2)
    return (within + group_size * groups).flatten(1)


def _cholesky(hessians: mx.array) -> tuple[mx.array, mx.array]:
    """The lower factors, and which are right: MLX returns nonsense for an indefinite matrix."""
    mx.eval(hessians)
    lower = mx.linalg.cholesky(hessians, stream=None if kernels.on_cuda() else mx.cpu)  # not Metal
    mx.eval(lower)  # by itself: Metal ends GPU work that waits for the CPU for a few seconds
    residual = mx.abs(mx.square(lower).sum(axis=2) / diagonal_of(hessians) - 1).max(axis=1)
    return lower, (residual < 1e-2) & (diagonal_of(lower).min(axis=1) > 0)


def factorize(hessians: mx.array, group_size: int, damping: float = DAMPING) -> Factors | None:
    """Factor H, or each of a stack, with `damping` times its mean diagonal added.

    One that says nothing counts as the identity, which feeds no error forward. None if all do.
    """
    hessians = hessians.reshape(-1, *hessians.shape[-2:])
    count, width, _ = hessians.shape
    units = diagonal_of(hessians).mean(axis=1)
    usable = (units > 0) & mx.isfinite(units)
    rising = _rising_order(diagonal_of(hessians), group_size)
    hessians = hessians[mx.arange(count)[:, None, None], rising[..., None], rising[:, None]]
    hessians, added = hessians / units[:, None, None], mx.full(count, damping)
    while usable.any():
        if not usable.all():
            hessians = mx.where(usable[:, None, None], hessians, mx.eye(width))
        hessians = plus_diagonal(hessians, added[:, None])
        lower, right = _cholesky(hessians)
        if right.all():
            del hessians
            # Read backwards, a lower factor is an upper one, and the largest inputs come first.
            root = diagonal_of(lower)[:, ::-1]
            by_group = mx.unflatten(lower, 2, (-1, group_size)).swapaxes(1, 2)[:, ::-1, ::-1, ::-1]
            feedback = mx.contiguous(by_group / root.reshape(count, -1, 1, group_size))
            return Factors(rising[:, ::-1], feedback, mx.square(root), mx.where(usable, units, 1))
        added, damping = 9 * damping * ~right, 10 * damping
        usable &= right | (damping < _MOST_DAMPING)
    return None


def row_feedback(slabs: mx.array, block: int) -> mx.array:
    """V in G = V Δ Vᵀ, for each of the `slabs`. It is lower triangular in blocks of `block` rows.

    The blocks on its diagonal are the identity, and so is all of it where G cannot be factored.
    """
    lower, right = _cholesky(slabs)
    lower = mx.where(right[:, None, None], lower, mx.eye(slabs.shape[1]))
    by_block = mx.unflatten(lower, 2, (-1, block)).swapaxes(1, 2)
    index = mx.arange(by_block.shape[1])
    mx.eval(diagonal := mx.unflatten(by_block, 2, (-1, block))[:, index, index])
    mx.eval(inverse := mx.linalg.tri_inv(diagonal, upper=False, stream=mx.cpu))
    return (by_block @ inverse).swapaxes(1, 2).flatten(2)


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


def divided(rows: mx.array, factors: Factors, index: int = 0) -> mx.array:
    """`rows` times the inverse of the damped H at `index`."""
    own = Factors(*(x[index : index + 1] for x in factors))
    order, pivots = own.order.squeeze(0), own.pivots
    inverse, ordered = _inverse(own.upper.squeeze(0)), rows[:, order] / own.units
    return ((ordered @ inverse.T / pivots) @ inverse)[:, mx.argsort(order)]
