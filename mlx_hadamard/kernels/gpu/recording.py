"""Turns a decoder layer's ordinary operations into the links of a chain, by running them dry."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from ..operands import AttendingLayer, RecurrentLayer
from ..selfcheck import noise
from ..tracing import recording
from . import checked, links
from .attend import Access, attend_new, example
from .chain import THREADS
from .jit import Launch

_OPERATIONS: dict[str, Callable[..., checked.Launches | None]] = {
    "linear": checked.on_tensor_cores,
    "chosen_linear": checked.chosen_linear,
    "normed_sum": checked.normed_sum,
    "route": links.route,
    "gated": links.gated,
    "combine": links.combine,
    "delta_rule": links.delta_rule,
}


class _Unchainable(Exception):
    pass


class _Recorder:
    """A back end that only promises results. Whatever MLX itself makes of one ends the attempt."""

    def __init__(self, given: Iterable[mx.array]) -> None:
        self.launches: list[Launch] = []
        self._known = set(map(id, given))

    def require(self, *arguments: Any) -> None:
        if any(isinstance(x, mx.array) and id(x) not in self._known for x in arguments):
            raise _Unchainable

    def add(self, more: checked.Launches | None) -> Any:
        if not more or any(launch.constants["THREADS"] != THREADS for launch in more):
            raise _Unchainable
        self.launches += more
        self._known.update(map(id, results := more[-1].promised))
        return results[0] if len(results) == 1 else tuple(results)

    def _operation(self, name: str, *arguments: Any) -> Any:
        if name not in _OPERATIONS:
            raise _Unchainable
        self.require(*arguments)
        return self.add(_OPERATIONS[name](*arguments))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._operation, name)


class Input(NamedTuple):
    """What a layer's links depend on, besides the layer and its cache."""

    shape: tuple[int, ...]
    dtype: mx.Dtype
    layer_input: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Piece:
    """Some links, from `x` to `y`. Its arrays only stand for others, and are never computed."""

    launches: list[Launch]
    x: mx.array
    given: list[mx.array]
    y: mx.array
    results: list[mx.array]  # they replace arrays of the cache
    noisy: Callable[[], list[mx.array]]  # new arrays like `given`


def attending(layer: AttendingLayer, form: Input, access: Access, whole: bool) -> Piece | None:
    """The `whole` layer, or only its attention, from q, k and v."""
    attention, steps = layer.attention, layer.steps
    shape = form.shape if whole else (*form.shape[:2], attention.heads.width)
    cache = functools.partial(example, attention, access, shape[0], form.dtype)

    def own_input() -> list[mx.array]:
        own = form.layer_input
        return [noise(own, form.dtype, 1, lazy=True)] if whole and own else []

    x, reading, extra = noise(shape, form.dtype, lazy=True), cache(), own_input()
    recorder = _Recorder([x, *extra])
    try:
        with recording(recorder):
            recorder.require(qkv := steps.project(x) if whole else x)
            y = recorder.add(attend_new(qkv, attention, access, reading))
            results = recorder.launches[-2].promised[3:]
            recorder.require(y := steps.finish(x, qkv, y, *extra) if whole else y)
    except _Unchainable:
        return None
    given = [*reading.arrays.values(), *extra]
    return Piece(
        recorder.launches, x, given, y, results, lambda: [*cache().arrays.values(), *own_input()]
    )


def recurrent(layer: RecurrentLayer, form: Input, like: Iterable[mx.array]) -> Piece | None:
    kinds = [(array.shape, array.dtype) for array in like]

    def noisy() -> list[mx.array]:
        return [noise(*kind, lazy=True) for kind in kinds]

    x, given = noise(form.shape, form.dtype, lazy=True), noisy()
    recorder = _Recorder([x, *given])
    try:
        with recording(recorder):
            y, *results = layer.recur(x, *given)
            recorder.require(y, *results)
    except _Unchainable:
        return None
    return Piece(recorder.launches, x, given, y, results, noisy)
