"""What calibration learns about the input of a layer."""

import itertools
from functools import reduce
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from ... import kernels
from ...kernels.reference import exact_matmul
from ...quant.factors import channel_damping, diagonal_of, plus_diagonal
from ...ranks import Ranks

# The covariances shrink toward zero as if this many tokens for each column had shown none.
_PRIOR_TOKENS_PER_COLUMN = 0.5
_UNSEEN_MEDIANS = 4
_HALF_MAX = 65504.0
SAMPLE_TOKENS = 4096


class _Channels(NamedTuple):
    """The mean square of each of the source's own channels. They may since have been rotated.

    A rotation spreads a massive channel over the whole diagonal. Shrinking or damping toward that
    diagonal would swamp all that the other channels say.
    """

    energy: mx.array
    rotation: mx.array | None

    def _plus(self, hessian: mx.array, diagonal: mx.array, share: mx.array) -> mx.array:
        if self.rotation is None:
            return plus_diagonal(hessian, diagonal * share)
        return hessian + exact_matmul(self.rotation.T * diagonal, self.rotation) * share[..., None]

    def shrunk(self, total: mx.array, tokens: Any) -> mx.array:
        """A Hessian from few tokens is noisy and singular, and a solver would fit that noise.

        For a stack of them, `tokens` is a column.
        """
        prior = _PRIOR_TOKENS_PER_COLUMN * len(self.energy)
        counts = mx.array(np.atleast_1d(tokens + prior), mx.float32)
        return self._plus(total / counts[..., None], self.energy, prior / counts)

    def damped(self, hessian: mx.array, routed: bool = False) -> mx.array:
        own = diagonal_of(hessian)
        if self.rotation is None:
            return plus_diagonal(hessian, channel_damping(own, routed))
        # Rotating back each expert's own would cost several times its factorization.
        share = own.sum(axis=-1, keepdims=True) / mx.maximum(self.energy.sum(), 1e-30)
        return self._plus(hessian, channel_damping(self.energy, routed), share)


def _plus_gram(total: mx.array, rows: mx.array) -> mx.array:
    step = kernels.rows_per_dispatch(4096, rows.shape[1] ** 2)
    for start in range(0, len(rows), step):
        mx.eval(total)  # or a matrix for each step would be waiting to be added
        total = total + kernels.gram(rows[start : start + step])
        mx.async_eval(total)
    return total


def _overflows_half(x: mx.array) -> bool:
    return bool(mx.abs(x).max().astype(mx.float32) > _HALF_MAX)


class Moments:
    """The running sum of x xᵀ, and the first `kept` inputs themselves.

    `rotation` is what the source's inputs were multiplied by, if anything. If `weights` are set,
    each token counts as often as they say, in their order.
    """

    def __init__(self, kept: int = 0, rotation: mx.array | None = None) -> None:
        self._kept, self._rotation = kept, rotation
        self._rows: list[mx.array] = []
        self._waiting: list[mx.array] = []
        self._total = mx.array(0.0)
        self._tokens = 0
        self.overflows_half = False
        self.weights: np.ndarray | None = None

    def add(self, x: mx.array, *_: object, **__: object) -> None:
        rows = x.reshape(-1, x.shape[-1])
        if self._tokens < self._kept:
            self._rows.append(rows[: self._kept - self._tokens] * 1)  # a copy, so the rest is freed
            mx.eval(self._rows)
        self._tokens += len(rows)
        self._waiting.append(rows)
        # Each addition passes over the whole sum, which takes longer than the products of few rows.
        if sum(map(len, self._waiting)) >= rows.shape[1] // 8:
            self._summed()

    def _weighted(self, latest: mx.array) -> mx.array:
        if self.weights is None:
            return latest
        own = self.weights.take(np.arange(self._tokens - len(latest), self._tokens), mode="wrap")
        return latest * mx.array(np.sqrt(own))[:, None]

    def _summed(self) -> mx.array:
        if self._waiting:
            rows, self._waiting = mx.concatenate(self._waiting), []
            self._total = _plus_gram(self._total, self._weighted(rows))
            if mx.diagonal(self._total).max() > _HALF_MAX**2 / 8:  # seldom, and quicker to ask
                self.overflows_half |= _overflows_half(rows)
        return self._total

    @property
    def empty(self) -> bool:
        return not self._tokens

    def joined(self, ranks: Ranks) -> "Moments":
        self._total = ranks.total(self._summed())
        counts = ranks.total(mx.array([self._tokens, self.overflows_half]))
        self._tokens, self.overflows_half = int(counts[0]), bool(counts[1])
        self._rows = [ranks.joined(mx.concatenate(self._rows))] if self._rows else []
        return self

    def sample(self) -> mx.array:
        return mx.concatenate(self._rows)

    def energy(self) -> mx.array:
        """The mean square of each channel."""
        return mx.diagonal(self._summed()) / self._tokens

    def channels(self) -> _Channels:
        if (q := self._rotation) is None:
            return _Channels(self.energy(), None)
        return _Channels(
            mx.abs((exact_matmul(q, self._summed()) * q).sum(axis=1)) / self._tokens, q
        )

    def hessian(self) -> mx.array:
        return self.channels().shrunk(self._summed(), self._tokens)


class RoutedInputs:
    """The tokens that each expert was given. They take less memory than a Hessian for each."""

    def __init__(self, rotation: mx.array | None = None) -> None:
        self._rotation = rotation
        self._channels: _Channels | None = None
        self._rows: list[mx.array] = []
        self._experts: list[np.ndarray] = []
        self._energy: mx.array | None = None
        self.overflows_half = False

    def add(self, x: mx.array, indices: mx.array, *_: object, **__: object) -> None:
        width = x.shape[-1]  # x is (..., 1, width), and its leading axes broadcast with indices
        shape = mx.broadcast_shapes(x.shape[:-2], indices.shape)
        self._rows.append(mx.broadcast_to(x.squeeze(-2), (*shape, width)).reshape(-1, width))
        mx.eval(self._rows[-1])
        self._experts.append(np.array(mx.broadcast_to(indices, shape)).ravel())
        self.overflows_half |= _overflows_half(x)
        self._energy = self._channels = None

    @property
    def empty(self) -> bool:
        return not self._rows

    def joined(self, ranks: Ranks) -> "RoutedInputs":
        if ranks.size > 1:
            self._rows = [ranks.joined(mx.concatenate(self._rows))]
            self._experts = [np.array(ranks.joined(mx.array(np.concatenate(self._experts))))]
            self.overflows_half = bool(ranks.total(mx.array([int(self.overflows_half)])))
        return self

    def sample(self) -> mx.array:
        return mx.concatenate(self._rows)[:SAMPLE_TOKENS]

    def _mean_square(self, back: mx.array | None = None) -> mx.array:
        total = mx.array(0.0)
        for rows in self._rows:
            rows = rows.astype(mx.float32)
            total = total + mx.square(rows if back is None else exact_matmul(rows, back)).sum(
                axis=0
            )
            mx.eval(total)
        return total / sum(map(len, self._rows))

    def energy(self) -> mx.array:
        """The mean square of each channel, over all experts."""
        if self._energy is None:
            self._energy = self._mean_square()
        return self._energy

    def channels(self) -> _Channels:
        if self._channels is None:
            q = self._rotation
            self._channels = _Channels(self.energy() if q is None else self._mean_square(q.T), q)
        return self._channels

    def hessian(self) -> mx.array:
        """That of all experts' tokens."""
        total = reduce(_plus_gram, self._rows, mx.array(0.0))
        return self.channels().shrunk(total, sum(map(len, self._rows)))

    def counts(self, experts: range) -> np.ndarray:
        return np.bincount(np.concatenate(self._experts), minlength=experts.stop)[experts]

    def hessians(self, experts: range) -> mx.array:
        """A stack. One that the router never picked gets the diagonal of all experts' tokens.

        Its own tokens differ from those, so there only a channel far above the median stands out.
        """
        picks = [(x >= experts.start) & (x < experts.stop) for x in self._experts]
        owners = np.concatenate([x[at] for x, at in zip(self._experts, picks, strict=True)])
        parts = (x[mx.array(np.flatnonzero(at))] for x, at in zip(self._rows, picks, strict=True))
        rows = mx.concatenate(list(parts))[mx.array(np.argsort(owners, kind="stable"))]
        counts, zero = self.counts(experts), mx.zeros(2 * rows.shape[1:])
        spans = itertools.pairwise([0, *np.cumsum(counts).tolist()])
        totals = [_plus_gram(zero, rows[start:stop]) for start, stop in spans]
        found = (channels := self.channels()).shrunk(mx.stack(totals), counts[:, None])
        if counts.all():
            return found
        evenly = _UNSEEN_MEDIANS * mx.median(channels.energy) * mx.array(counts == 0)
        return plus_diagonal(found, evenly[:, None])


Statistics = Moments | RoutedInputs
