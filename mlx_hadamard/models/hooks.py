"""Watches or changes what modules are called with, for the length of a `with` statement."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..model_file.layers import extend
from .layers import EMBEDDINGS

# Called with the module's own method, then the arguments. Returns what the module should.
Hook = Callable[..., Any]
Hooks = Iterable[tuple[nn.Module, Hook]]


class _HookedCall(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call_hook(super().__call__, *args, **kwargs)


class _HookedHead(nn.Module):
    def as_linear(self, x: mx.array) -> mx.array:
        return self._head_hook(super().as_linear, x)


@contextlib.contextmanager
def _one_hook(module: nn.Module, mixin: type, name: str, hook: Hook) -> Iterator[None]:
    kind = type(module)
    assert not isinstance(module, mixin), "a method takes one hook at a time"
    extend(module, mixin)
    vars(module)[name] = hook
    try:
        yield
    finally:
        module.__class__ = kind
        del vars(module)[name]


@contextlib.contextmanager
def hooked(calls: Hooks, lookups: Hooks = ()) -> Iterator[None]:
    """Route each module's calls through its hook.

    For an embedding, `calls` means its use as a head, and `lookups` its use on tokens.
    """
    with contextlib.ExitStack() as stack:
        for module, hook in calls:
            if isinstance(module, EMBEDDINGS):
                stack.enter_context(_one_hook(module, _HookedHead, "_head_hook", hook))
            else:
                stack.enter_context(_one_hook(module, _HookedCall, "_call_hook", hook))
        for module, hook in lookups:
            stack.enter_context(_one_hook(module, _HookedCall, "_call_hook", hook))
        yield


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[nn.Module]:
    """Afterwards the model has the parameters and the training flag that it has now."""
    parameters, training = model.parameters(), model.training
    try:
        yield model
    finally:
        model.update(parameters).train(training)
