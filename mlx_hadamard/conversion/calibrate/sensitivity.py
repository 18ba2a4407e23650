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
from ...errors import first_line
from ...models.hooks import Hook, borrowed, hooked
from ...models.layers import EMBEDDINGS, EXPERTS, matrix_of
from ...progress import Progress
from ..job import Job
from ..journal import Journal
from ..resources import recycling_activations
from .sampling import sampler
from .statistics import SAMPLE_TOKENS

_ENTRY, _WINDOW = "sensitivity", 256
_CAPPED_TOKENS = 3  # of a window


@dataclass(frozen=True)
class Sensitivity:
    """By the path of each layer. All are empty if gradients were not taken."""

    # That mean of g² for each token of the windows. Experts have one for all tokens.
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    lookups: dict[str, np.ndarray] = field(default_factory=dict)  # the same, at an embedding's rows
    channels: dict[str, np.ndarray] = field(default_factory=dict)  # the mean of g² by output
    # Under an empty path: the mean probability that the model gives each token.
    predictions: dict[str, np.ndarray] = field(default_factory=dict)


def short_windows(windows: np.ndarray) -> np.ndarray:
    """The text on which sensitivity and costs are measured."""
    return windows[: SAMPLE_TOKENS // min(_WINDOW, windows.shape[1]), :_WINDOW]


def _row_shares(layer: nn.Module) -> mx.array:
    matrix, energy = matrix_of(layer), []
    step = max((1 << 22) * len(matrix.weight) // matrix.weight.size, 1)
    for at in range(0, len(matrix.weight), step):
        rows = kernels.dequantize(matrix.rows(slice(at, at + step)), mx.float32)
        energy.append(mx.square(rows).sum(axis=-1))
        mx.eval(energy[-1])
    total = mx.concatenate(energy).reshape(-1, matrix.shape[0]).sum(axis=0) + 1e-30
    shares = total / total.sum()
    mx.eval(shares)
    return shares


@dataclass
class _Taps:
    """Notes the gradient as it passes each output. `zero` ties them all to `mx.grad`'s argument."""

    zero: mx.array = field(default_factory=lambda: mx.array(0.0))
    seen: dict[tuple[str, bool], list[mx.array]] = field(default_factory=lambda: defaultdict(list))
    # In NumPy: an array that is computed inside `mx.grad` keeps its whole graph alive.
    channels: dict[str, np.ndarray] = field(default_factory=dict)

    def tap(
        self, key: tuple[str, bool], shares: mx.array, call: Hook, *args: Any, **kwargs: Any
    ) -> mx.array:
        def backward(_inputs: Any, dy: mx.array, _y: Any) -> tuple[mx.array, mx.array]:
            squares = mx.square(dy.astype(mx.float32)).reshape(-1, dy.shape[-1])
            self.seen[key].append(by_token := squares @ shares)
            # A few tokens have gradients so large that they alone would rank the channels.
            most = mx.sort(by_token)[-1 - len(by_token) * _CAPPED_TOKENS // _WINDOW]
            sums = mx.minimum(1, most / (by_token + 1e-30)) @ squares
            mx.eval(self.seen[key][-1], sums)
            if not key[1]:
                self.channels[key[0]] = self.channels.get(key[0], 0) + np.array(sums)
            return dy, mx.array(0.0)

        identity: Any = mx.custom_function(lambda y, _zero: y)
        identity.vjp(backward)
        return identity(call(*args, **kwargs), self.zero)


def measure_sensitivity(
    model: nn.Module, paths: list[str], windows: np.ndarray, seed: int, progress: Progress
) -> Sensitivity:
    """If MLX cannot differentiate `model`, it raises an error that `lacks_gradient` knows."""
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

    predicted: list[np.ndarray] = []

    def log_likelihood(zero: mx.array, tokens: mx.array, uniform: mx.array) -> mx.array:
        taps.zero = zero
        logits = model(tokens)[0].astype(mx.float32)
        drawn = kernels.sample(mx.stop_gradient(logits), uniform)
        mx.eval(mean := mx.softmax(mx.stop_gradient(logits)[::4], axis=-1).mean(axis=0))
        predicted.append(np.array(mean))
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
        outputs={path: x.ravel() for (path, lookup), x in found.items() if not lookup},
        lookups={path: x.ravel() for (path, lookup), x in found.items() if lookup},
        channels={path: x / windows.size for path, x in taps.channels.items()},
        predictions={"": np.mean(predicted, axis=0)},
    )


def _measure_into(journal: Journal, job: Job, windows: np.ndarray) -> None:
    model, paths = sampler(job.source, merged=False), list(job.source.layout.shapes)
    found, problem = Sensitivity(), None
    try:
        with recycling_activations():
            few = short_windows(windows)
            found = measure_sensitivity(model, paths, few, job.calibration.seed, job.progress)
    except (ValueError, RuntimeError) as error:
        if not kernels.lacks_gradient(error):
            raise
        problem = first_line(error)
    arrays = [(kind, path, x) for kind, each in vars(found).items() for path, x in each.items()]
    values = np.concatenate([np.zeros(1), *(x for *_, x in arrays)], dtype=np.float32)
    facts = {"problem": problem, "arrays": [(kind, path, len(x)) for kind, path, x in arrays]}
    journal.save(_ENTRY, facts, {"values": mx.array(values)})


def recall_sensitivity(job: Job, windows: np.ndarray, journal: Journal) -> Sensitivity:
    """Rank 0 measures it, unless an earlier run has, and hands it to the others."""
    found, first = Sensitivity(), job.ranks.rank == 0
    if not job.takes_gradients:
        return found
    if first and journal.read(_ENTRY) is None:
        _measure_into(journal, job, windows)
    facts, at = journal.broadcast(_ENTRY), 1
    values = np.array(job.ranks.joined(journal.tensors(_ENTRY)["values"] if first else mx.zeros(0)))
    if facts["problem"]:
        job.notes.add(f"Bits are spread evenly: the model has no gradient. ({facts['problem']})")
    for kind, path, size in facts["arrays"]:
        getattr(found, kind)[path], at = values[at : at + size].astype(np.float64), at + size
    return found
