"""How much the model's output depends on each layer's, token by token, from gradients.

To second order, an error e in a layer's output costs the KL ½ (g·e)². Here g is the gradient of
the log-likelihood at that output, with tokens drawn from the model itself. The rounding errors of
different rows are independent, and each is as large as its row. So a token's error costs ½ |e|²
times the mean of g², with each row weighted by its energy.

Tokens must not be averaged apart from their errors: a window's first token has the largest
gradient at the values, and by far the smallest input.

The Fisher information as a measure of rounding's cost is from "BRECQ" (Li et al., 2021).
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ... import kernels
from ...errors import first_line
from ...models.hooks import Hook, hooked
from ...models.layers import EMBEDDINGS, EXPERTS, matrix_of
from ..forecast.resources import recycling_activations
from ..job import Job
from ..journal import Journal
from .backward import Scalar, backward_pass
from .statistics import SAMPLE_TOKENS

_ENTRY, _STAGE, _WINDOW = "sensitivity", "Measuring sensitivity", 256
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


class Taps:
    """Notes the gradient as it passes the output of each of the layers at `paths`."""

    def __init__(self, paths: Collection[str], shape: tuple[int, ...], seed: int) -> None:
        self._paths, self._shape = paths, shape  # of the windows
        self._uniform = np.random.default_rng(seed).random(shape, np.float32)
        self._zero = mx.array(0.0)  # ties every tap to an argument of `mx.grad`
        self._window = 0
        # In NumPy: an array that is computed inside `mx.grad` keeps its whole graph alive.
        self._prices: dict[tuple[str, bool], np.ndarray] = defaultdict(lambda: np.zeros(shape))
        self._channels: dict[str, np.ndarray] = {}
        self._predicted = np.zeros(1)
        self._shares: dict[str, mx.array] = {}

    def _note(self, key: tuple[str, bool], shares: mx.array, routed: bool, dy: mx.array) -> None:
        squares, length = mx.square(dy.astype(mx.float32)).reshape(-1, dy.shape[-1]), self._shape[1]
        by_token = squares @ shares
        # A few tokens have gradients so large that they alone would rank the channels.
        most = mx.sort(by_token)[-1 - len(by_token) * _CAPPED_TOKENS // _WINDOW]
        sums = mx.minimum(1, most / (by_token + 1e-30)) @ squares
        mx.eval(by_token, sums)
        prices = np.array(by_token, np.float64)
        in_order = len(prices) == length and not routed
        self._prices[key][self._window] += prices if in_order else prices.sum() / length
        if not key[1]:
            self._channels[key[0]] = self._channels.get(key[0], 0) + np.array(sums)

    def _tap(self, note: Callable[[mx.array], None], call: Hook, *args: Any, **kw: Any) -> mx.array:
        def backward(_inputs: Any, dy: mx.array, _y: Any) -> tuple[mx.array, mx.array]:
            note(dy)
            return dy, mx.array(0.0)

        identity: Any = mx.custom_function(lambda y, _zero: y)
        identity.vjp(backward)
        return identity(call(*args, **kw), self._zero)

    def watching(self, modules: dict[str, nn.Module]) -> AbstractContextManager[None]:
        calls, lookups = [], []
        for path in filter(modules.__contains__, self._paths):
            layer = modules[path]
            if path not in self._shares:
                self._shares[path] = _row_shares(layer)
            note = partial(
                self._note, (path, False), self._shares[path], isinstance(layer, EXPERTS)
            )
            calls.append((layer, partial(self._tap, note)))
            if isinstance(layer, EMBEDDINGS):
                width = matrix_of(layer).shape[1]
                note = partial(self._note, (path, True), mx.full(width, 1 / width), False)
                lookups.append((layer, partial(self._tap, note)))
        return hooked(calls, lookups)

    def at_logits(self, logits: mx.array, window: int) -> mx.array:
        mx.eval(rows := logits.squeeze(0).astype(mx.float32))
        mx.eval(drawn := kernels.sample(rows, mx.array(self._uniform[window])))
        self._predicted = self._predicted + np.array(mx.softmax(rows[::4], axis=-1).mean(axis=0))
        with kernels.differentiating():
            gradient = mx.grad(lambda x: kernels.cross_entropy(x, drawn).sum())(rows)
        mx.eval(gradient := gradient.astype(logits.dtype)[None])
        return gradient

    def gradients(self, function: Scalar, inputs: list[mx.array], window: int) -> list[mx.array]:
        def tied(arguments: list[mx.array]) -> mx.array:
            self._zero, self._window = arguments[0], window
            return function(arguments[1:])

        with kernels.differentiating():
            return mx.grad(tied)([mx.array(0.0), *inputs])[1:]

    def sensitivity(self) -> Sensitivity:
        prices, tokens = self._prices.items(), math.prod(self._shape)
        return Sensitivity(
            outputs={path: x.ravel() for (path, lookup), x in prices if not lookup},
            lookups={path: x.ravel() for (path, lookup), x in prices if lookup},
            channels={path: x / tokens for path, x in self._channels.items()},
            predictions={"": self._predicted / self._shape[0]},
        )


def _measure_into(journal: Journal, job: Job, windows: np.ndarray, own: Journal) -> None:
    found, problem, few = Sensitivity(), None, short_windows(windows)
    taps = Taps(job.source.layout.shapes, few.shape, job.calibration.seed)
    try:
        with recycling_activations():
            backward_pass(job.source, few, taps, own, partial(job.progress, _STAGE))
        found = taps.sensitivity()
    except (ValueError, RuntimeError) as error:
        if not kernels.lacks_gradient(error):
            raise
        problem = first_line(error)
    arrays = [(kind, path, x) for kind, each in vars(found).items() for path, x in each.items()]
    values = np.concatenate([np.zeros(1), *(x for *_, x in arrays)], dtype=np.float32)
    metadata = {"problem": problem, "arrays": [(kind, path, len(x)) for kind, path, x in arrays]}
    journal.save(_ENTRY, metadata, {"values": mx.array(values)})


def load_or_compute_sensitivity(
    job: Job, windows: np.ndarray, journal: Journal, own: Journal
) -> Sensitivity:
    """Rank 0 measures it, unless an earlier run has, and hands it to the others.

    `journal` may be that of several outputs. The activations wait in the job's `own`.
    """
    found, first = Sensitivity(), job.ranks.rank == 0
    if not job.takes_gradients:
        return found
    if first and journal.read(_ENTRY) is None:
        _measure_into(journal, job, windows, own)
    metadata, at = journal.broadcast(_ENTRY), 1
    values = np.array(job.ranks.joined(journal.tensors(_ENTRY)["values"] if first else mx.zeros(0)))
    if metadata["problem"]:
        job.notes.add(f"Bits are spread evenly: the model has no gradient. ({metadata['problem']})")
    for kind, path, size in metadata["arrays"]:
        getattr(found, kind)[path], at = values[at : at + size].astype(np.float64), at + size
    return found
