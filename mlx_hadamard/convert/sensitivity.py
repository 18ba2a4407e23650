"""How much the model's output depends on each layer's, from gradients.

To second order, an error e in a layer's output costs the KL ½ eᵀ G e. G is the second moment of
the gradient of the log-likelihood at that output, with tokens drawn from the model itself. Only
its diagonal is kept, since the rounding errors of different rows are independent.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .. import kernels
from ..models.intercept import TABLES, Handler, intercept, intercept_lookup
from ..progress import Progress


@dataclass(frozen=True)
class Sensitivity:
    """The diagonal of G by layer, as a mean over tokens. For experts, it sums over those chosen."""

    outputs: dict[str, np.ndarray]  # of linear layers, and of a table that serves as the head
    lookups: dict[str, np.ndarray]  # of the rows that a table gives


class _Taps:
    """Adds an array of zeros to each output, so that its gradient can be asked for."""

    def __init__(self, model: nn.Module, paths: list[str]) -> None:
        self.keys: list[tuple[str, bool]] = []
        self.zeros: list[mx.array] = []
        self._next = 0
        modules = dict(model.named_modules())
        for path in paths:
            intercept(modules[path], self._handler(path, False))
            if isinstance(modules[path], TABLES):
                intercept_lookup(modules[path], self._handler(path, True))

    def start(self, zeros: list[mx.array]) -> None:
        self.zeros, self._next = zeros, 0

    def _handler(self, path: str, lookup: bool) -> Handler:
        def handler(call: Handler, *args: Any, **kwargs: Any) -> mx.array:
            y = call(*args, **kwargs)
            if self._next == len(self.zeros):  # the first run finds the shapes
                self.keys.append((path, lookup))
                self.zeros.append(mx.zeros(y.shape, y.dtype))
            self._next += 1
            return y + self.zeros[self._next - 1]

        return handler


def measure(
    model: nn.Module, paths: list[str], windows: np.ndarray, seed: int, progress: Progress
) -> Sensitivity:
    """`model` is spent afterwards. Raises ValueError if MLX cannot differentiate it."""
    taps, rng = (
        _Taps(model.train(), paths),
        np.random.default_rng(seed),
    )  # some kernels have no gradient
    with kernels.reference_only():
        model(mx.array(windows[:1]))
    zeros = taps.zeros

    def log_likelihood(added: list[mx.array], tokens: mx.array, uniform: mx.array) -> mx.array:
        taps.start(added)
        logits = model(tokens)[0].astype(mx.float32)
        drawn = kernels.reference.sample(mx.stop_gradient(logits), uniform)
        return kernels.reference.cross_entropy(logits, mx.stop_gradient(drawn)).sum()

    totals: dict[tuple[str, bool], Any] = defaultdict(float)
    for done, window in enumerate(windows):
        progress("Measuring sensitivity", done, len(windows))
        uniform = mx.array(rng.random(len(window), np.float32))
        gradients = mx.grad(log_likelihood)(zeros, mx.array(window[None]), uniform)
        sums = [
            mx.square(g.astype(mx.float32)).reshape(-1, g.shape[-1]).sum(axis=0) for g in gradients
        ]
        del gradients
        mx.eval(sums)
        for key, squares in zip(taps.keys, sums, strict=True):
            totals[key] += np.array(squares, np.float64) / windows.size
    progress("Measuring sensitivity", len(windows), len(windows))
    outputs, lookups = (
        {path: x for (path, kind), x in totals.items() if kind == lookup}
        for lookup in (False, True)
    )
    return Sensitivity(outputs, lookups)
