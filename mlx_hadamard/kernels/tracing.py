"""Whether this thread is inside `mx.grad`, `mx.vmap`, `mx.compile` or the like.

A plain fast kernel has no derivative, and on the CPU it runs at once, so inside a transformation
it would lose a gradient without a word. MLX has no function that tells, so there are two ways:

- Any MLX refuses to evaluate a traced array, with one error inside a transformation and with
  another outside. That uses only its Python interface, but raising costs 14 µs at each kernel.
- The C++ method `array::is_tracer()` answers at once. Calling it relies on the layout of an array,
  so it is used only with releases of MLX whose source was read for that.
"""

import functools
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal

import mlx.core as mx

from .. import compat
from .operands import Matrix

_inference = ContextVar("inference", default=False)
wanted_gradients: ContextVar[Literal["activations", "ranges"] | None] = ContextVar(
    "gradients", default=None
)

Detector = Callable[[], bool]


def _by_error() -> Detector:
    traced = []

    def keep(x: mx.array) -> mx.array:
        traced.append(x + 1)  # it has no value, and never will
        return x

    def tracing() -> bool:
        try:
            mx.async_eval(traced)
        except (RuntimeError, ValueError) as error:
            return "inside a graph transformation" in str(error)
        return False

    mx.vmap(keep)(mx.zeros(1))
    return tracing


def _works(tracing: Detector) -> bool:
    seen = []

    def probe(x: mx.array) -> mx.array:
        seen.append(tracing())
        return x

    mx.grad(probe)(mx.array(0.0))
    return seen == [True]


@functools.cache
def _detector() -> Detector:
    for make in compat.is_tracer, _by_error:
        if (detector := make()) and _works(detector):
            return detector
    warnings.warn(
        "The fast kernels are off: they do not know this mlx. Upgrade mlx-hadamard.",
        stacklevel=1,
    )
    return lambda: True


def transforming() -> bool:
    return _detector()() and not _inference.get()


def shapeless(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
    """`mx.compile(function, shapeless=True)`, but only outside transformations.

    First called inside one, on arrays that it does not trace, MLX compiles their shapes in and
    keeps that for every later call. So `function` must call nothing long that is compiled so.
    """
    compiled = mx.compile(function, shapeless=True)
    return lambda *args: (function if _detector()() else compiled)(*args)


def derived(y: mx.array | None, inputs: tuple[mx.array, ...], backward: Callable[..., Any]) -> Any:
    """`y`, which a kernel made of `inputs`. `backward` turns its gradient into theirs."""
    if y is None:
        return None
    function = mx.custom_function(lambda *_: y)
    function.vjp(lambda _inputs, dy, _y: backward(dy))
    return function(*inputs)


def trained_ranges(matrix: Matrix) -> tuple[mx.array, ...]:
    """The scales and biases, if the matrix is affine and their gradients are wanted."""
    if wanted_gradients.get() != "ranges" or matrix.mode != "affine":
        return ()
    return matrix.parts["scales"], matrix.parts["biases"]


def with_output_scales(y: mx.array, matrix: Matrix, rows: Any = ...) -> mx.array:
    """The product `y`, through which a trellis matrix's output scales now get their gradient."""
    if wanted_gradients.get() != "ranges" or matrix.trellis is None:
        return y
    scales = matrix.parts["output_scales"][rows]
    return y * (scales / mx.stop_gradient(scales)).astype(y.dtype)


def finished_experts(y: mx.array, indices: mx.array, stack: Matrix) -> mx.array:
    """The products `y` of the experts at `indices`, with their output scales and biases."""
    y = with_output_scales(y, stack, indices[..., None])
    return y if stack.bias is None else y + stack.bias[indices[..., None]]


def inference_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`mx.compile(function)` with the fast GPU kernels in it. Call it outside transformations."""

    def traced(*args: mx.array) -> Any:
        token = _inference.set(True)
        try:
            return function(*args)
        finally:
            _inference.reset(token)

    return mx.compile(traced)
