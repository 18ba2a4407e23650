"""How much the model's output depends on each layer's, token by token, from gradients.

To second order, an error e in a layer's output costs the KL ½ (g·e)². Here g is the gradient of
the log-likelihood at that output, with tokens drawn from the model itself. The rounding errors of
different rows are independent, and each is as large as its row. So a token's error costs ½ |e|²
times the mean of g², with each row weighted by its energy.

Tokens must not be averaged apart from their errors: a window's first token has the largest
gradient at the values, and by far the smallest input.

The Fisher information as a measure of rounding's cost is from "BRECQ" (Li et al., 2021).
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ... import kernels
from ...models.hooks import Hook, borrowed, hooked
from ...models.layers import EMBEDDINGS, EXPERTS, matrix_of
from ...progress import Progress


@dataclass(frozen=True)
class Sensitivity:
    """That mean of g² by layer, for each token of the windows. Experts have one for all tokens."""

    outputs: dict[str, np.ndarray]  # of linear layers, and of an embedding that serves as the head
    lookups: dict[str, float]  # of the rows that an embedding gives


def _row_shares(layer: nn.Module) -> mx.array:
    squares = mx.square(kernels.dequantize(matrix_of(layer), mx.float32))
    energy = squares.sum(axis=-1).reshape(-1, squares.shape[-2]).sum(axis=0) + 1e-30
    shares = energy / energy.sum()
    mx.eval(shares)
    return shares


@dataclass
class _Taps:
    """Notes the gradient as it passes each output. `zero` ties them all to `mx.grad`'s argument."""

    zero: mx.array = field(default_factory=lambda: mx.array(0.0))
    seen: dict[tuple[str, bool], list[mx.array]] = field(default_factory=lambda: defaultdict(list))

    def tap(
        self, key: tuple[str, bool], shares: mx.array, call: Hook, *args: Any, **kwargs: Any
    ) -> mx.array:
        def backward(_inputs: Any, dy: mx.array, _y: Any) -> tuple[mx.array, mx.array]:
            self.seen[key].append((mx.square(dy.astype(mx.float32)) @ shares).flatten())
            mx.eval(self.seen[key][-1])
            return dy, mx.array(0.0)

        identity: Any = mx.custom_function(lambda y, _zero: y)
        identity.vjp(backward)
        return identity(call(*args, **kwargs), self.zero)


def measure_sensitivity(
    model: nn.Module, paths: list[str], windows: np.ndarray, seed: int, progress: Progress
) -> Sensitivity:
    """Raises ValueError if MLX cannot differentiate `model`."""
    taps, modules = _Taps(), dict(model.named_modules())
    calls, lookups = [], []
    for path in paths:
        layer = modules[path]
        calls.append((layer, partial(taps.tap, (path, False), _row_shares(layer))))
        if isinstance(layer, EMBEDDINGS):
            width = matrix_of(layer).shape[1]
            lookups.append((layer, partial(taps.tap, (path, True), mx.full(width, 1 / width))))
    with borrowed(model), hooked(calls, lookups):
        # Some of mlx-lm's kernels have no gradient, and are left out in training.
        return _through_windows(model.train(), taps, windows, seed, progress)


def _through_windows(
    model: nn.Module, taps: _Taps, windows: np.ndarray, seed: int, progress: Progress
) -> Sensitivity:
    modules, rng, length = (
        dict(model.named_modules()),
        np.random.default_rng(seed),
        windows.shape[1],
    )

    def log_likelihood(zero: mx.array, tokens: mx.array, uniform: mx.array) -> mx.array:
        taps.zero = zero
        logits = model(tokens)[0].astype(mx.float32)
        drawn = kernels.sample(mx.stop_gradient(logits), uniform)
        return kernels.cross_entropy(logits, mx.stop_gradient(drawn)).sum()

    found: dict[tuple[str, bool], np.ndarray] = defaultdict(lambda: np.zeros(windows.shape))
    for done, window in enumerate(windows):
        progress("Measuring sensitivity", done, len(windows))
        uniform = mx.array(rng.random(length, np.float32))
        with kernels.differentiating():
            mx.grad(log_likelihood)(mx.array(0.0), mx.array(window[None]), uniform)
        while taps.seen:
            key, calls = taps.seen.popitem()
            by_token = len(calls) == 1 and len(calls[0]) == length
            by_token &= not isinstance(modules[key[0]], EXPERTS)
            squares = np.array(mx.concatenate(calls), np.float64)
            found[key][done] = squares if by_token else squares.sum() / length
    progress("Measuring sensitivity", len(windows), len(windows))
    return Sensitivity(
        {path: x.ravel() for (path, lookup), x in found.items() if not lookup},
        {path: float(x.mean()) for (path, lookup), x in found.items() if lookup},
    )
