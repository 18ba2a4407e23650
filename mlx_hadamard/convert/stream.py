"""Runs the calibration text through the source one decoder block at a time.

The model is called once, on all the windows. Each block is intercepted: it runs over the windows
in slices while its layers' inputs are recorded, is handed to the caller, and is then freed. The
architecture's own code makes the masks and whatever else passes between blocks.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_map

from .. import kernels
from ..models.building import Weights, dense_weights
from ..models.intercept import EXPERTS, Handler, intercept
from ..models.loading import accelerate
from ..models.streaming import release
from ..progress import Progress
from ..team import ALONE, Team
from .journal import Journal
from .source import Source
from .statistics import Moments, RoutedInputs, Statistics

_VALUES_AT_ONCE = 1 << 22  # tokens times the widest layer, on a CPU
_BOOKMARK_EVERY_SECONDS = 10


@dataclass(frozen=True)
class Stage:
    """One decoder block, or with an empty path everything outside the blocks."""

    path: str
    modules: dict[str, nn.Module]  # by full path, like the tensors
    weights: Weights
    inputs: dict[tuple[str, ...], Statistics]
    read_directly: set[str]
    token_counts: np.ndarray  # in the calibration text, by token


class Bookmark:
    """The activations after a recent block, so that a later run need not compute them again."""

    def __init__(self, journal: Journal, name: str) -> None:
        self._journal, self._name, self._saved_at = journal, name, time.monotonic()
        self.block: str | None = journal.facts(name)

    def load(self) -> mx.array:
        hidden = dict(mx.load(str(self._journal.path(self._name))))["x"]  # type: ignore[arg-type]
        mx.eval(hidden)
        return hidden

    def offer(self, block: str, hidden: mx.array) -> None:
        if time.monotonic() - self._saved_at >= _BOOKMARK_EVERY_SECONDS:
            self._journal.save(self._name, block, {"x": hidden})
            self._saved_at = time.monotonic()


def _in_slices(call: Handler, windows: int, step: int, args: Any, kwargs: Any) -> Any:
    """`call(*args, **kwargs)`, on `step` of the windows at a time."""

    def by_window(x: Any) -> bool:  # masks have two axes, or a first axis of 1
        return isinstance(x, mx.array) and x.ndim > 2

    def part(start: int) -> Any:
        def cut(x: Any) -> Any:
            return x[start : start + step] if by_window(x) and len(x) == windows else x

        result = call(*tree_map(cut, args), **tree_map(cut, kwargs))
        mx.eval(result)
        return result

    parts = [part(start) for start in range(0, windows, step)]
    whole = tree_map(lambda *xs: mx.concatenate(list(xs)) if by_window(xs[0]) else xs[0], *parts)
    mx.eval(whole)
    return whole


def _recorder(statistics: Statistics, lazy: bool) -> Handler:
    def handler(call: Handler, *args: Any, **kwargs: Any) -> Any:
        statistics.add(*args, **kwargs)
        if not lazy:
            return call(*args, **kwargs)
        with kernels.reference_only():  # so that the head's logits are never computed
            return call(*args, **kwargs)

    return handler


def stream(
    source: Source,
    windows: np.ndarray,
    visit: Callable[[Stage], None],
    progress: Progress,
    team: Team = ALONE,
    finished: Collection[str] = (),
    bookmark: Bookmark | None = None,
) -> None:
    """Call `visit` with each block in turn, then with the embeddings, the head and the rest.

    Stages in `finished` are not visited. Every rank visits the others, with the same statistics.
    """
    layout, model = source.layout, source.checkpoint.plain_model()
    weights = dense_weights(model, source.dtype)
    modules = dict(accelerate(model, source.checkpoint.config, merged=False).named_modules())
    counts = np.bincount(windows.ravel(), minlength=layout.vocabulary)
    own = np.resize(windows, (max(len(windows), team.size), windows.shape[1]))  # none may be idle
    own = own[team.share(len(own))]
    widest = max((shape[-1] for shape in layout.shapes.values()), default=1)
    tokens = min(_VALUES_AT_ONCE // widest, 2048) if kernels.on_cpu() else 8192
    step = max(tokens // windows.shape[1], 1)

    inputs: dict[tuple[str, ...], Statistics] = {}
    for group in layout.groups:
        first, stage = modules[group[0]], layout.stage_of(group[0])
        if stage not in finished:
            inputs[group] = RoutedInputs() if isinstance(first, EXPERTS) else Moments()
            intercept(first, _recorder(inputs[group], lazy=not stage))

    calls_left, left = dict(layout.blocks), [path for path in layout.stages if path not in finished]
    steps, bookmark = len(left), bookmark if layout.chained else None
    skipped = (
        layout.stages[: layout.stages.index(bookmark.block) + 1]
        if bookmark and bookmark.block
        else []
    )

    def finish(path: str) -> None:
        def taken(items: dict[str, Any]) -> dict[str, Any]:
            prefix = f"{path}." if path else ""
            return {name: items.pop(name) for name in list(items) if f"{name}.".startswith(prefix)}

        seen = {
            g: inputs.pop(g).joined(team) for g in list(inputs) if layout.stage_of(g[0]) == path
        }
        stage = Stage(path, taken(modules), taken(weights), seen, layout.read_directly, counts)
        if path in left:
            visit(stage)
            left.remove(path)
            progress("Solving blocks", steps - len(left), steps)
        release(stage.modules.values())

    def block_handler(path: str) -> Handler:
        def handler(call: Handler, *args: Any, **kwargs: Any) -> Any:
            if bookmark and path in skipped:
                finish(path)
                return bookmark.load() if path == bookmark.block else args[0]
            result = _in_slices(call, len(own), step, args, kwargs)
            calls_left[path] -= 1
            if not calls_left[path]:
                finish(path)
            if bookmark:
                bookmark.offer(path, result)
            return result

        return handler

    for path in layout.blocks:
        intercept(modules[path], block_handler(path))
    progress("Solving blocks", 0, steps)
    model(mx.array(own))
    finish("")
