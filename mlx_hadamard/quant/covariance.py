"""G, the covariance of the loss's gradient at a matrix's outputs, which says what errors cancel.

All of it would take more room than the matrix. So the rows are cut into *slabs* of up to 1,024,
and only what the rows of one slab share is kept. A head of attention lies within a slab.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import mlx.core as mx
import numpy as np

from .factors import diagonal_of, plus_diagonal

MOST_BLOCKS, _UNIT = 16, 64
# Gradients have heavy tails. From this many tokens, half of what G shows is taken to be noise.
_NOISY_TOKENS, _LEAST_DAMPING = 16384, 0.1


def slab_rows(rows: int) -> int | None:
    """The height of a matrix's slabs, if it can be cut into any."""
    heights = range(MOST_BLOCKS * _UNIT, 0, -_UNIT)
    return next((height for height in heights if rows % height == 0), None)


@dataclass(frozen=True, eq=False)
class Covariance:
    slabs: mx.array  # (slabs, height, height)
    rows: np.ndarray  # (slabs, height): the row of the matrix that each stands for

    @classmethod
    def estimated(cls, sums: mx.array, tokens: int) -> "Covariance":
        """Each row is damped by a share of its own energy and of the median row's."""
        energy, share = diagonal_of(sums).astype(mx.float32), _NOISY_TOKENS / tokens
        damping = max(share, _LEAST_DAMPING) * (energy + mx.median(energy))
        slabs = plus_diagonal(sums.astype(mx.float32), damping) / (energy.mean() + 1e-30)
        return cls(slabs, np.arange(energy.size).reshape(energy.shape))

    @property
    def height(self) -> int:
        return self.rows.shape[1]

    def scaled(self, factors: mx.array) -> "Covariance":
        """Once each row of the matrix is multiplied by its factor."""
        own = factors.astype(mx.float32)[mx.array(self.rows)]
        return Covariance(self.slabs / (own[:, None] * own[..., None]), self.rows)

    def renumbered(self, order: mx.array) -> "Covariance":
        """Once the matrix is `matrix[order]`."""
        return Covariance(self.slabs, np.argsort(np.array(order))[self.rows])

    def through(self, change: Callable[[mx.array], mx.array]) -> "Covariance":
        """Of `change(gradient)`. That mixes rows, which are in order, only within their slab."""
        slabs = self.slabs
        for _ in range(2):
            slabs = mx.unflatten(change(slabs.flatten(0, 1)), 0, self.rows.shape).swapaxes(1, 2)
        return Covariance(slabs, self.rows)

    @cached_property
    def by_rising_gradient(self) -> "Covariance":
        """For a stack of matrices, which must have one order."""
        return self.by_rising_cost(np.ones(self.rows.size))

    def by_rising_cost(self, energies: np.ndarray) -> "Covariance":
        """With each slab in that order. A row's error is as large as its entry of `energies`."""
        costs = np.array(diagonal_of(self.slabs)) * energies[self.rows]
        order = np.argsort(costs, axis=1, kind="stable")
        slab, at = mx.arange(len(order))[:, None, None], mx.array(order)
        slabs = self.slabs[slab, at[..., None], at[:, None]]
        return Covariance(slabs, np.take_along_axis(self.rows, order, axis=1))
