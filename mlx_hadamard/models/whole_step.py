"""Gathers a decoding step's layers, so that a back end can run them all at once.

mlx-lm's own code still makes the masks and walks the layers. Each layer only notes what it was
called with and passes its input on. The last one, or one that cannot wait, runs those before it.
"""

import operator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import kernels
from ..kernels import Visit
from ..portable.layers import extend


@dataclass
class _Waiting:
    last: nn.Module
    x: mx.array | None = None
    prompt: bool | None = None  # as the first layer found it
    visits: list[Visit] = field(default_factory=list)


_waiting: ContextVar[_Waiting | None] = ContextVar("waiting", default=None)


def gathering() -> bool:
    return _waiting.get() is not None


def in_prompt(x: mx.array, cache: Any) -> bool:
    """False only in a gathered step that adds one token to a text."""
    if (waiting := _waiting.get()) is None:
        return True
    if waiting.prompt is None:
        waiting.prompt = x.shape[1] > 1 or _is_new(cache)
    return waiting.prompt


def _is_new(cache: Any) -> bool:
    """A cache that was trimmed to nothing is not `empty`, and a recurrent one has no offset."""
    offset = getattr(cache, "offset", None)
    return offset == 0 if isinstance(offset, int) else not hasattr(cache, "empty") or cache.empty()


def _require_unchanged(waiting: _Waiting, x: mx.array) -> None:
    if waiting.visits and x is not waiting.x:
        raise RuntimeError(
            "This model changes the stream between layers. Use the reference kernels."
        )


def caught_up(x: mx.array) -> mx.array:
    """`x`, after the layers that have been waiting."""
    if (waiting := _waiting.get()) is None or not waiting.visits:
        return x
    _require_unchanged(waiting, x)
    visits, waiting.visits = waiting.visits, []
    return kernels.decode(visits, x)


def decode_in_turn(layer: nn.Module, visit: Visit, x: mx.array) -> mx.array:
    if (waiting := _waiting.get()) is None:
        return kernels.decode([visit], x)
    _require_unchanged(waiting, x)
    waiting.x = x
    waiting.visits.append(visit)
    return caught_up(x) if layer is waiting.last else x


@dataclass(frozen=True)
class _Layers:
    """As they were installed. If one is replaced or wrapped, its caller may want its output."""

    name: str
    modules: list[nn.Module]
    kinds: list[type]

    def are_those_of(self, body: nn.Module) -> bool:
        now = body[self.name]
        same = [*map(type, now)] == self.kinds and all(map(operator.is_, now, self.modules))
        return same and getattr(body, "pipeline_size", 1) == 1


class _Gathers(nn.Module):
    """Mixin for the module that walks the layers."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layers = self._gathered
        token = _waiting.set(_Waiting(layers.modules[-1]) if layers.are_those_of(self) else None)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            _waiting.reset(token)


def body_of(model: nn.Module) -> tuple[nn.Module, str]:
    """The module that holds the decoder layers, and its name for them."""
    first = model.layers[0]
    return next(
        (module, name)
        for module in model.modules()
        for name, value in module.items()
        if isinstance(value, list) and value and value[0] is first
    )


def gather_steps(body: nn.Module, name: str) -> None:
    extend(body, _Gathers)
    body._gathered = _Layers(name, list(body[name]), [*map(type, body[name])])
