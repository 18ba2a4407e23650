"""Runs the calibration text through the source one decoder block at a time.

The model is called once, on all the windows. Each block is intercepted: it runs over the windows
in slices while its layers' inputs are recorded, is handed to the caller, and is then freed. The
architecture's own code makes the masks and whatever else passes between blocks.
"""

from collections.abc import Callable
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
from ..progress import Progress
from .source import Source
from .statistics import Moments, RoutedInputs, Statistics
from .survey import survey

_TOKENS_AT_ONCE = 2048


@dataclass(frozen=True)
class Stage:
    """One decoder block, or with an empty path everything outside the blocks."""

    path: str
    modules: dict[str, nn.Module]  # by full path, like the tensors
    weights: Weights
    inputs: dict[tuple[str, ...], Statistics]
    read_directly: set[str]
    token_counts: np.ndarray  # in the calibration text, by token


def _in_slices(call: Handler, shape: tuple[int, ...], args: Any, kwargs: Any) -> Any:
    """`call(*args, **kwargs)`, a few windows at a time. `shape` is (windows, length)."""
    windows, step = shape[0], max(_TOKENS_AT_ONCE // shape[1], 1)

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


def _release(modules: dict[str, nn.Module]) -> None:
    for module in modules.values():
        module.__dict__.pop("_remembered", None)
        module.__dict__.pop("_handler", None)
        for name in [name for name, value in module.items() if isinstance(value, mx.array)]:
            module[name] = mx.zeros((0,))


def stream(
    source: Source, windows: np.ndarray, visit: Callable[[Stage], None], progress: Progress
) -> None:
    """Call `visit` with each block in turn, then with the embeddings, the head and the rest."""
    layout = survey(source.checkpoint.plain_model())
    model = source.checkpoint.plain_model()
    weights = dense_weights(model, source.dtype)
    modules = dict(accelerate(model, source.checkpoint.config, merged=False).named_modules())
    calls_left, steps = dict(layout.blocks), len(layout.blocks) + 1

    inputs: dict[tuple[str, ...], Statistics] = {}
    prefixes = tuple(f"{block}." for block in layout.blocks)
    for group in layout.groups:
        first = modules[group[0]]
        inputs[group] = RoutedInputs() if isinstance(first, EXPERTS) else Moments()
        intercept(first, _recorder(inputs[group], lazy=not group[0].startswith(prefixes)))

    def finish(path: str) -> None:
        prefix = f"{path}." if path else ""
        stage = Stage(
            path,
            {name: modules.pop(name) for name in list(modules) if f"{name}.".startswith(prefix)},
            {name: weights.pop(name) for name in list(weights) if name.startswith(prefix)},
            {group: inputs.pop(group) for group in list(inputs) if group[0].startswith(prefix)},
            layout.read_directly,
            np.bincount(windows.ravel(), minlength=layout.vocabulary),
        )
        visit(stage)
        _release(stage.modules)
        calls_left.pop(path, None)
        progress("Solving blocks", steps - len(calls_left) - bool(path), steps)

    def block_handler(path: str) -> Handler:
        def handler(call: Handler, *args: Any, **kwargs: Any) -> Any:
            result = _in_slices(call, windows.shape, args, kwargs)
            calls_left[path] -= 1  # a looped model runs each block several times
            if not calls_left[path]:
                finish(path)
            return result

        return handler

    for path in layout.blocks:
        intercept(modules[path], block_handler(path))
    progress("Solving blocks", 0, steps)
    model(mx.array(windows))
    finish("")
