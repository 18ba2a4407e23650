"""Whether this thread is inside `mx.grad`, `mx.vmap`, `mx.compile` or the like.

A plain tuned kernel has no derivative, and on the CPU it runs at once, so inside a transformation
it would lose a gradient without a word. MLX's Python interface cannot tell, but its C++ one can:
`array::is_tracer()` is true during a transformation for an array whose tracer flag is set.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal

import mlx.core as mx

from .operands import Matrix

_IS_TRACER = "_ZNK3mlx4core5array9is_tracerEv"
# An array is a pointer to its description. In one that is all ones, the flag is set wherever it is.
_DESCRIPTION = ctypes.create_string_buffer(b"\x01" * 4096)
_FLAGGED_ARRAY = (ctypes.c_void_p * 2)(ctypes.addressof(_DESCRIPTION), None)

_inference = ContextVar("inference", default=False)
wanted_gradients: ContextVar[Literal["activations", "ranges"] | None] = ContextVar(
    "gradients", default=None
)


def _works(tracing: Callable[[], bool]) -> bool:
    seen = []

    def probe(x: mx.array) -> mx.array:
        seen.append(tracing())
        return x

    mx.grad(probe)(mx.array(0.0))
    return seen == [True]


@functools.cache
def _detector() -> Callable[[], bool]:
    is_tracer = getattr(ctypes.PyDLL(mx.__file__), _IS_TRACER, None)
    if is_tracer is not None:
        is_tracer.restype = ctypes.c_bool
        if _works(detector := functools.partial(is_tracer, _FLAGGED_ARRAY)):
            return detector
    warnings.warn(
        "The tuned kernels are off: they do not know this mlx. Upgrade mlx-hadamard.",
        stacklevel=1,
    )
    return lambda: True


def transforming() -> bool:
    return _detector()() and not _inference.get()


def derived(y: mx.array | None, inputs: tuple[mx.array, ...], backward: Callable[..., Any]) -> Any:
    """`y`, which a kernel made of `inputs`. `backward` turns its gradient into theirs."""
    if y is None:
        return None
    function = mx.custom_function(lambda *_: y)
    function.vjp(lambda _inputs, dy, _y: backward(dy))
    return function(*inputs)


def trained_ranges(matrix: Matrix) -> tuple[mx.array, ...]:
    """The scales and biases, if the matrix has both and their gradients are wanted."""
    if wanted_gradients.get() != "ranges" or matrix.scales is None or matrix.biases is None:
        return ()
    return matrix.scales, matrix.biases


def inference_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`mx.compile(function)` with the tuned GPU kernels in it. Call it outside transformations."""

    def traced(*args: mx.array) -> Any:
        token = _inference.set(True)
        try:
            return function(*args)
        finally:
            _inference.reset(token)

    return mx.compile(traced)
