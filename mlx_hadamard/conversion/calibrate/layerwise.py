"""Runs the calibration text through the source one decoder layer at a time.

The model is called once, on all the windows. Each decoder layer has a hook: it runs over the
windows in slices while its linears' inputs are recorded, is handed to the caller, and is then
freed. The architecture's own code makes the masks and whatever else passes between the layers.
"""

import functools
import gc
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from ... import kernels
from ...checkpoint.building import dense_weights
from ...checkpoint.streaming import read_weights_of, release
from ...models.acceleration import accelerate
from ...models.hooks import Hook, hooked
from ...models.layers import EMBEDDINGS, EXPERTS, LINEARS
from ...progress import Progress
from ...ranks import ONE_RANK, Ranks
from ...rotate.rows import Tensor
from ..journal import Journal
from ..source.opening import Source
from ..source.trace import Trace
from .sensitivity import Sensitivity
from .slices import Slicer
from .statistics import SAMPLE_TOKENS, Moments, RoutedInputs, Statistics

_VALUES_AT_ONCE = 1 << 22  # tokens times the widest layer, on a CPU
_BOOKMARK_EVERY_SECONDS = 10


@dataclass(frozen=True)
class Stage:
    """One decoder layer, or with an empty path everything outside the decoder layers."""

    path: str
    modules: dict[str, nn.Module]  # by full path, like the tensors
    weights: Mapping[str, Tensor]  # rotated matrices are `Rows`
    inputs: dict[tuple[str, ...], Statistics]
    read_directly: set[str]
    token_counts: np.ndarray  # in the calibration text, by token
    sensitivity: Sensitivity = field(default_factory=Sensitivity)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Stage":
        return replace(self, weights=MappingProxyType({**self.weights, **tensors}))


class Bookmark:
    """The activations after a recent decoder layer, so that a later run can start there."""

    def __init__(self, journal: Journal, name: str) -> None:
        self._journal, self._name, self._saved_at = journal, name, time.monotonic()
        self.layer: str | None = journal.broadcast(name)

    def load(self) -> mx.array:
        return self._journal.tensors(self._name)["x"]

    def offer(self, layer: str, hidden: mx.array) -> None:
        if time.monotonic() - self._saved_at >= _BOOKMARK_EVERY_SECONDS:
            self._journal.save(self._name, layer, {"x": hidden})
            self._saved_at = time.monotonic()


def read_outer_weights(model: nn.Module, layout: Trace) -> None:
    """Likewise all outside the decoder layers, but for a separate head, which is not computed."""
    modules = dict(model.named_modules())
    for name, tensor in tree_flatten(model.parameters()):
        path = name.rpartition(".")[0]
        head = isinstance(modules.get(path), LINEARS) and tensor.shape[:1] == (layout.vocabulary,)
        if not head and not layout.stage_of(path):
            mx.eval(tensor)


def _opened(hidden: mx.array, openings: list[mx.array | None]) -> mx.array:
    def window(x: mx.array, rows: mx.array | None) -> mx.array:
        return x if rows is None else mx.concatenate([rows.astype(x.dtype), x[len(rows) :]])

    return mx.stack(list(map(window, hidden, openings)))


class _Pending:
    """A model's stages that have not been handed over yet, with what their layers have seen."""

    def __init__(
        self, source: Source, windows: np.ndarray, finished: Collection[str], kept: int
    ) -> None:
        self.model, self._layout = source.checkpoint.plain_model(), source.layout
        self._source, self._weights = source, dense_weights(self.model, source.dtype)
        accelerate(self.model, source.checkpoint.config, lazy=True)
        self.modules = dict(self.model.named_modules())
        self._counts = np.bincount(windows.ravel(), minlength=self._layout.vocabulary)
        self._inputs: dict[tuple[str, ...], Statistics] = {}
        for group in self._layout.groups:
            first, stage = self.modules[group[0]], self._layout.stage_of(group[0])
            if stage not in finished:
                q = source.residual_rotation if group[0] in source.rotated_inputs else None
                self._inputs[group] = (
                    RoutedInputs(q) if isinstance(first, EXPERTS) else Moments(kept, q)
                )

    def recorders(self) -> list[tuple[nn.Module, Hook]]:
        return [(self.modules[group[0]], partial(self._record, group)) for group in self._inputs]

    def _record(self, group: tuple[str, ...], call: Hook, *args: Any, **kwargs: Any) -> Any:
        self._inputs[group].add(*args, **kwargs)
        if self._layout.stage_of(group[0]):
            return call(*args, **kwargs)
        with kernels.reference_only():  # so that the head's logits are never computed
            return call(*args, **kwargs)

    def forget_embeddings(self) -> None:
        """Once the tokens are looked up, an embedding can wait on disk for its own stage."""
        fresh = self._source.checkpoint.plain_model()
        weights = dense_weights(fresh, self._source.dtype)
        for path, module in fresh.named_modules():
            if isinstance(module, EMBEDDINGS) and not self._layout.stage_of(path):
                release([self.modules[path]])
                self.modules[path].update(module.parameters())
                self._weights[f"{path}.weight"] = weights[f"{path}.weight"]

    def weigh(self, found: Sensitivity, shape: tuple[int, ...], own: list[int]) -> None:
        """`own` are this rank's among windows of that shape."""
        for group, statistics in self._inputs.items():
            weights = found.token_weights(group, shape)
            if weights is not None and isinstance(statistics, Moments):
                statistics.weights = weights.take(own, axis=0, mode="wrap")

    def take(self, path: str, ranks: Ranks, sensitivity: Sensitivity) -> Stage:
        def taken(items: dict[str, Any]) -> dict[str, Any]:
            prefix = f"{path}." if path else ""
            return {name: items.pop(name) for name in list(items) if f"{name}.".startswith(prefix)}

        groups = [group for group in self._inputs if self._layout.stage_of(group[0]) == path]
        seen = {group: self._inputs.pop(group) for group in groups}
        # Where each expert is a linear layer of its own, the router may never call one.
        inputs = {
            group: statistics.joined(ranks)
            for group, statistics in seen.items()
            if ranks.total(mx.array([int(statistics.empty)])).item() == 0
        }
        modules, weights = taken(self.modules), taken(self._weights)
        return Stage(
            path=path,
            modules=modules,
            weights=MappingProxyType(weights),
            inputs=inputs,
            read_directly=self._layout.read_directly,
            token_counts=self._counts,
            sensitivity=sensitivity,
        )


def windows_at_once(layout: Trace, length: int) -> int:
    tokens = min(_VALUES_AT_ONCE // layout.widest, 2048) if kernels.on_cpu() else 4096
    inside = (shape for path, shape in layout.shapes.items() if layout.stage_of(path))
    largest = max((shape[-2] * shape[-1] for shape in inside), default=1)
    return max(kernels.rows_per_dispatch(tokens, largest) // length, 1)


def visit_stages(
    source: Source,
    windows: np.ndarray,
    visit: Callable[[Stage], None],
    *,
    progress: Progress,
    ranks: Ranks = ONE_RANK,
    finished: Collection[str] = (),
    bookmark: Bookmark | None = None,
    with_samples: bool = False,
    openings: Mapping[int, mx.array] = MappingProxyType({}),
    sensitivity: Callable[[str], Sensitivity] = lambda _: Sensitivity(),
) -> None:
    """Call `visit` with each decoder layer in turn, then with the embeddings and the head.

    Stages in `finished` are not visited. Every rank visits the others, with the same statistics.
    `with_samples` keeps some inputs of each layer as they are. `openings` has, by the index of
    a window, rows that replace the first of its embeddings. `sensitivity` gives a stage's, on the
    first of the windows or on more.
    """
    kept = SAMPLE_TOKENS // ranks.size if with_samples else 0
    layout, pending = source.layout, _Pending(source, windows, finished, kept)
    own = np.resize(windows, (max(len(windows), ranks.size), windows.shape[1]))  # no rank is idle
    indices = np.arange(len(own))[ranks.share(len(own))].tolist()
    own, step = own[indices], windows_at_once(layout, windows.shape[1])
    calls_left, wanted = (
        dict(layout.decoder_layers),
        [p for p in layout.stages if p not in finished],
    )
    resumed_at = layout.stages.index(bookmark.layer) if bookmark and bookmark.layer else -1
    started = False

    @functools.lru_cache(maxsize=1)
    def measured(path: str) -> Sensitivity:
        return sensitivity(path) if path in wanted else Sensitivity()

    def finish(path: str) -> None:
        stage = pending.take(path, ranks, measured(path))
        if path in wanted:
            visit(stage)
            progress("Solving blocks", wanted.index(path) + 1, len(wanted))
        release(stage.modules.values())
        del stage
        kernels.return_memory()

    def run_layer(path: str, call: Hook, *args: Any, **kwargs: Any) -> Any:
        nonlocal started
        if bookmark and layout.stages.index(path) <= resumed_at:
            finish(path)
            return bookmark.load() if path == bookmark.layer else args[0]
        if not started:
            started = True
            mx.eval(args, kwargs)
            pending.forget_embeddings()
            kernels.return_memory()
        if openings and path == layout.stages[0] and calls_left == layout.decoder_layers:
            args = _opened(args[0], [openings.get(index) for index in indices]), *args[1:]
        if not openings:  # gradients were taken on the text that images replace
            pending.weigh(measured(path), windows.shape, indices)
        read_weights_of(pending.modules[path])
        result = Slicer(layout, len(own)).run(path, call, step, args, kwargs)
        calls_left[path] -= 1  # a looped model runs each decoder layer several times
        if not calls_left[path]:
            finish(path)
        if bookmark:
            bookmark.offer(path, result)
        return result

    hooks = [(pending.modules[path], partial(run_layer, path)) for path in layout.decoder_layers]
    gc.collect()  # a model that sampled the text may still be waiting for this
    kernels.return_memory()
    progress("Solving blocks", 0, len(wanted))
    read_outer_weights(pending.model, layout)
    with hooked([*hooks, *pending.recorders()]):
        pending.model(mx.array(own))
    finish("")
