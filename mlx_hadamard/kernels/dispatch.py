"""Chooses the back end for the default device, and falls back to the reference."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any, TypeVar, cast

import mlx.core as mx

from .cpu import backend as cpu
from .cpu import gradients as cpu_gradients
from .cpu import library
from .device import gpu_memory, on_cpu, on_cuda, on_metal
from .gpu import backend as gpu
from .gpu import gradients as gpu_gradients
from .gpu.sinks import differentiable_sinks
from .tracing import transforming, wanted_gradients

Operation = TypeVar("Operation", bound=Callable[..., Any])

_enabled = ContextVar(
    "kernels enabled", default=os.environ.get("MLX_HADAMARD_KERNELS") != "reference"
)


def compute_dtype(stored: mx.Dtype) -> mx.Dtype:
    """Of a model's activations. A CPU has no fast 16-bit arithmetic, so it uses float32."""
    return mx.float32 if on_cpu() else stored


def backend() -> ModuleType | None:
    """The module whose functions stand in for the reference's at this moment, if there is one."""
    if not _enabled.get():
        return None
    # Loading the CPU kernels also speeds up MLX's own matmul, which the reference uses.
    chosen = (cpu if library.load() else None) if on_cpu() else gpu
    if chosen is None or not transforming():
        return chosen
    return (cpu_gradients if chosen is cpu else gpu_gradients) if wanted_gradients.get() else None


@contextlib.contextmanager
def differentiating(ranges: bool = False) -> Iterator[None]:
    """Keep fast kernels on inside `mx.grad`. Nothing else may trace meanwhile.

    Matrices get no gradient, except with `ranges` the tensors that their codec trains.
    """
    token = wanted_gradients.set("ranges" if ranges else "activations")
    try:
        with differentiable_sinks() if on_metal() else contextlib.nullcontext():
            yield
    finally:
        wanted_gradients.reset(token)


@contextlib.contextmanager
def reference_only() -> Iterator[None]:
    token = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(token)


def dispatched(reference: Operation) -> Operation:
    """`reference`, run by the back end's function of the same name unless that returns None."""
    name = reference.__name__

    @functools.wraps(reference)
    def operation(*args: Any, **kwargs: Any) -> Any:
        kernel = getattr(backend(), name, None)
        result = kernel(*args, **kwargs) if kernel else None
        return reference(*args, **kwargs) if result is None else result

    return cast(Operation, operation)


@contextlib.contextmanager
def recycling_buffers(limit: int) -> Iterator[None]:
    """Let MLX keep about `limit` bytes of freed buffers, since fresh pages are slow to get.

    By itself it keeps hardly any on a CPU, and on a Mac nearly all the memory that there is.
    """
    limit = max(limit, (gpu_memory() or 0) // 16)
    before = None if on_cuda() else mx.set_cache_limit(limit)
    try:
        yield
    finally:
        if before is not None:
            mx.set_cache_limit(before)


def return_memory() -> None:
    """Give freed memory back. glibc would keep it, and place larger arrays beside it."""
    if not on_cuda():
        mx.clear_cache()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
