"""Notes the gradients as they pass each layer's output, and sums them up into a `Sensitivity`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ... import kernels
from ...models.hooks import Hook, hooked
from ...models.layers import EMBEDDINGS, EXPERTS, matrix_of
from ...quant.covariance import slab_rows
from ..source.trace import Trace
from .backward import Scalar
from .sensitivity import Sensitivity

# A few tokens have gradients so large that they alone would decide all sums over tokens.
_CAPPED_SHARE = 0.002
_VALUES_AT_ONCE = 1 << 24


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


def _slices(rows: mx.array) -> list[slice]:
    step = max(_VALUES_AT_ONCE // rows.shape[1], 1)
    return [slice(at, at + step) for at in range(0, len(rows), step)]


class _Passed(NamedTuple):
    path: str
    looked_up: bool
    dy: mx.array
    experts: mx.array | None  # the one that gave each of its rows


class Taps:
    """`products` says which layers get their Σ g gᵀ. `keep` is handed each finished stage."""

    def __init__(
        self,
        layout: Trace,
        uniform: np.ndarray,
        products: Callable[[str], bool],
        keep: Callable[[str, Sensitivity], None],
    ) -> None:
        self._layout, self._products, self._keep = layout, products, keep
        self._uniform = uniform  # (windows, length): draws the tokens that are predicted
        self._zero = mx.array(0.0)  # ties every tap to an argument of `mx.grad`
        self._passed: list[_Passed] = []
        self._shares: dict[str, mx.array] = {}
        self._prices: dict[tuple[str, bool], np.ndarray] = {}
        self._sums: dict[tuple[str, str], mx.array] = {}  # by a field of `Sensitivity`, and a path

    def _add(self, kind: str, path: str, x: mx.array) -> None:
        self._sums[kind, path] = self._sums[kind, path] + x if (kind, path) in self._sums else x
        mx.async_eval(self._sums[kind, path])

    def _price(self, passed: _Passed, dy: mx.array, windows: range) -> np.ndarray:
        """Of each row of `dy`."""
        width, path = dy.shape[1], passed.path
        shares = mx.full(width, 1 / width) if passed.looked_up else self._shares[path]
        parts = (np.array(mx.square(dy[at].astype(mx.float32)) @ shares) for at in _slices(dy))
        prices = np.nan_to_num(np.concatenate(list(parts)), posinf=0)
        total = self._prices.setdefault((path, passed.looked_up), np.zeros_like(self._uniform))
        own = total[windows.start : windows.stop]
        in_order = len(prices) == own.size and passed.experts is None
        own += prices.reshape(own.shape) if in_order else prices.sum() / own.size
        return prices

    def _note(self, passed: _Passed, windows: range) -> None:
        path, dy = passed.path, passed.dy.reshape(-1, passed.dy.shape[-1])
        prices = self._price(passed, dy, windows)
        if passed.looked_up or dy.shape[1] == self._layout.vocabulary:
            return
        most = np.quantile(prices, 1 - _CAPPED_SHARE)
        factors = mx.array(np.sqrt(np.minimum(1, most / (prices + 1e-30))), mx.float32)[:, None]
        if passed.experts is not None:
            experts = mx.broadcast_to(passed.experts, passed.dy.shape[:-2]).flatten()
            every = mx.arange(self._layout.shapes[path][0])
            chosen = (every[:, None] == experts).astype(mx.float32)
            self._add("picks", path, chosen.sum(axis=1))
        for at in _slices(dy):
            rows = dy[at] * factors[at]
            if self._products(path) and (height := slab_rows(rows.shape[1])):
                by_slab = mx.unflatten(rows, 1, (-1, height)).swapaxes(0, 1)
                self._add("products", path, kernels.gram(by_slab))
            if passed.experts is not None:
                self._add("channels", path, chosen[:, at] @ mx.square(rows))
            else:
                self._add("channels", path, mx.square(rows).sum(axis=0))

    def _tap(self, path: str, kind: str, call: Hook, *args: Any, **kwargs: Any) -> mx.array:
        experts = (*args, *kwargs.values())[1] if kind == "experts" else None

        def backward(_inputs: Any, dy: mx.array, _y: Any) -> tuple[mx.array, mx.array]:
            # Whatever is computed inside `mx.grad` keeps its whole graph alive, so it waits.
            self._passed.append(_Passed(path, kind == "lookup", dy, experts))
            return dy, mx.array(0.0)

        identity: Any = mx.custom_function(lambda y, _zero: y)
        identity.vjp(backward)
        return identity(call(*args, **kwargs), self._zero)

    def watching(self, modules: dict[str, nn.Module]) -> AbstractContextManager[None]:
        calls, lookups = [], []
        for path in filter(modules.__contains__, self._layout.shapes):
            layer = modules[path]
            if path not in self._shares:
                self._shares[path] = _row_shares(layer)
            kind = "experts" if isinstance(layer, EXPERTS) else "linear"
            calls.append((layer, partial(self._tap, path, kind)))
            if isinstance(layer, EMBEDDINGS):
                lookups.append((layer, partial(self._tap, path, "lookup")))
        return hooked(calls, lookups)

    def at_logits(self, logits: mx.array, window: int) -> mx.array:
        mx.eval(logits := logits.squeeze(0))
        parts = []
        for at in _slices(logits):
            rows = logits[at].astype(mx.float32)
            mx.eval(drawn := kernels.sample(rows, mx.array(self._uniform[window, at])))
            self._add("predictions", "", mx.softmax(rows[::8], axis=-1).sum(axis=0))
            with kernels.differentiating():
                part = mx.grad(lambda x, y: kernels.cross_entropy(x, y).sum())(rows, drawn)
            parts.append(part.astype(logits.dtype))
            mx.eval(parts[-1])
        return mx.concatenate(parts)[None]

    def gradients(self, function: Scalar, inputs: list[mx.array], windows: range) -> list[mx.array]:
        def tied(arguments: list[mx.array]) -> mx.array:
            self._zero = arguments[0]
            return function(arguments[1:])

        with kernels.differentiating():
            found = mx.grad(tied)([mx.array(0.0), *inputs])[1:]
        passed, self._passed = self._passed, []
        mx.eval(found, [(each.dy, each.experts) for each in passed])
        while passed:
            self._note(passed.pop(), windows)
        return found

    def finish(self, stage: str) -> None:
        found, stage_of = Sensitivity(self._uniform.size), self._layout.stage_of
        for path, looked_up in [key for key in self._prices if stage_of(key[0]) == stage]:
            prices = self._prices.pop((path, looked_up))
            (found.lookups if looked_up else found.outputs)[path] = prices
        for kind, path in [key for key in self._sums if stage_of(key[1]) == stage]:
            x = self._sums.pop((kind, path))
            if mx.isfinite(x.sum()):  # or the gradient has overflowed, and says nothing
                getattr(found, kind)[path] = (
                    x.astype(mx.bfloat16) if kind == "products" else np.array(x)
                )
        self._keep(stage, found)
