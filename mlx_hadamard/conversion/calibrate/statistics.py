"""What calibration learns about the input of a layer."""

from functools import reduce

import mlx.core as mx
import numpy as np

from ... import kernels
from ...ranks import Ranks

# The covariances shrink toward zero as if this many tokens for each column had shown none.
_PRIOR_TOKENS_PER_COLUMN = 0.5
_HALF_MAX = 65504.0
SAMPLE_TOKENS = 4096


def _shrunk(total: mx.array, tokens: int, energy: mx.array) -> mx.array:
    """A Hessian from few tokens is noisy and singular, and a solver would fit that noise."""
    prior = _PRIOR_TOKENS_PER_COLUMN * len(energy)
    index = mx.arange(len(energy))
    return (total / (tokens + prior)).at[index, index].add(energy * (prior / (tokens + prior)))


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
    """The running sum of x xᵀ, and the first `kept` inputs themselves."""

    def __init__(self, kept: int = 0) -> None:
        self._kept = kept
        self._rows: list[mx.array] = []
        self._total = mx.array(0.0)
        self._tokens = 0
        self.overflows_half = False

    def add(self, x: mx.array, *_: object, **__: object) -> None:
        rows = x.reshape(-1, x.shape[-1])
        self._total = _plus_gram(self._total, rows)
        if self._tokens < self._kept:
            self._rows.append(rows[: self._kept - self._tokens] * 1)  # a copy, so the rest is freed
            mx.eval(self._rows)
        self._tokens += len(rows)
        if mx.diagonal(self._total).max() > _HALF_MAX**2:  # seldom, and much quicker to ask
            self.overflows_half |= _overflows_half(rows)

    @property
    def empty(self) -> bool:
        return not self._tokens

    def joined(self, ranks: Ranks) -> "Moments":
        self._total = ranks.total(self._total)
        counts = ranks.total(mx.array([self._tokens, self.overflows_half]))
        self._tokens, self.overflows_half = int(counts[0]), bool(counts[1])
        self._rows = [ranks.joined(mx.concatenate(self._rows))] if self._rows else []
        return self

    def sample(self) -> mx.array:
        return mx.concatenate(self._rows)

    def energy(self) -> mx.array:
        """The mean square of each channel."""
        return mx.diagonal(self._total) / self._tokens

    def hessian(self, expert: int | None = None) -> mx.array:
        return _shrunk(self._total, self._tokens, self.energy())


class RoutedInputs:
    """The tokens that each expert was given. They take less memory than a Hessian for each."""

    def __init__(self) -> None:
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
        self._energy = None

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

    def energy(self) -> mx.array:
        """The mean square of each channel, over all experts."""
        if self._energy is None:
            total = mx.array(0.0)
            for rows in self._rows:
                total = total + mx.square(rows.astype(mx.float32)).sum(axis=0)
                mx.eval(total)
            self._energy = total / sum(map(len, self._rows))
        return self._energy

    def hessian(self, expert: int | None = None) -> mx.array | None:
        """That of one expert, or None if the router never picked it. By default, of all."""
        if expert is None:
            total = reduce(_plus_gram, self._rows, mx.array(0.0))
            return _shrunk(total, sum(map(len, self._rows)), self.energy())
        chosen = [
            rows[mx.array(np.flatnonzero(experts == expert))]
            for rows, experts in zip(self._rows, self._experts, strict=True)
            if expert in experts
        ]
        if not chosen:
            return None
        x = mx.concatenate(chosen)
        return _shrunk(_plus_gram(mx.array(0.0), x), len(x), self.energy())


Statistics = Moments | RoutedInputs
