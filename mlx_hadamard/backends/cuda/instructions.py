"""Turns a layer's operations into launches, which are the instructions of a megakernel.

Nothing is computed here. An array only stands for a value, and gives its shape and dtype.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from ...kernels import Norm, Routing, Table
from ...kernels.gpu import checked, delta_net, token_ops
from ...kernels.gpu.attend import CacheAccess, attend_new, example
from ...kernels.gpu.jit import MEGAKERNEL_THREADS, Launch
from ...kernels.gpu.launches import Opened
from ...kernels.gpu.tensor_cores import routed, tables
from ...kernels.selfcheck import noise
from ...program import ops


@dataclass(frozen=True, eq=False)
class Form:
    """What a layer's launches depend on, besides the layer and its cache."""

    shape: tuple[int, ...]
    dtype: mx.Dtype
    layer_input: tuple[int, ...] | None


_form = functools.cache(Form)


def form_of(x: mx.array | Form, layer_input: mx.array | None = None) -> Form:
    """Equal forms are one object, which is a quicker key than a dtype."""
    return _form(x.shape, x.dtype, None if layer_input is None else layer_input.shape)


@dataclass(frozen=True, eq=False)
class Lowered:
    """Some launches, from `x` to `y`."""

    launches: list[Launch]
    x: mx.array
    given: list[mx.array]  # the cache's arrays, and then the layer's own input
    y: mx.array
    results: list[mx.array]  # for the cache: its new arrays, and what a step can be redone from
    noisy: Callable[[], list[mx.array]]  # new arrays like `given`


class _NoKernel(Exception):
    pass


def _mixture(
    op: ops.Experts, x: mx.array, logits: mx.array, routing: Routing, rest: list[Any]
) -> checked.Launches | None:
    if not checked.are_few(math.prod(x.shape[:-1]) * routing.chosen, op.gate.matrix):
        return None
    gates, ups = (routed.spread_out(x, logits, routing, each) for each in (op.gate, op.up))
    if not gates or not ups:
        return None
    opened = Opened(ups[-1].promised[0], op.function)
    last = routed.summed_up(gates[-1].promised, opened, op.down, *rest)
    return last and [*gates, *ups, *last]


class _Emitter:
    def __init__(self) -> None:
        self.launches: list[Launch] = []

    def emit(self, more: checked.Launches | None) -> Any:
        if not more or any(launch.constants["THREADS"] != MEGAKERNEL_THREADS for launch in more):
            raise _NoKernel
        self.launches += more
        results = more[-1].promised
        return results[0] if len(results) == 1 else tuple(results)

    def _in_turn(
        self, op: ops.Experts, x: mx.array, logits: mx.array, route: ops.Route, rest: list[Any]
    ) -> Any:
        """A mixture whose chosen experts are too wide to be summed by one thread group."""
        emit = self.emit
        weights, indices = emit(token_ops.route(logits, route.routing))
        gate, up = (emit(checked.chosen_linear(x, indices, each)) for each in (op.gate, op.up))
        inner = emit(token_ops.gated(gate, up, op.function))
        results = emit(checked.chosen_linear(inner, indices, op.down))
        return emit(token_ops.combine(results, weights, *rest))

    def _stateless(self, op: ops.Op, *inputs: Any) -> Any:
        emit = self.emit
        match op, inputs:
            case ops.Linear(own), (x, residual):
                return emit(
                    checked.on_tensor_cores(x, own.matrix, own.before, own.rotation, residual)
                )
            case ops.Gate(function, head_size), (gate, up):
                return emit(token_ops.gated(gate, up, function, head_size))
            case ops.NormedSum(norm), (x, residual):
                return emit(checked.normed_sum(x, norm, residual))
            case ops.Route() | ops.Experts(), _:  # their `Combine` emits them
                return op, *inputs
            case ops.Combine(), ((experts, x, _), (route, logits), *rest):
                together = _mixture(experts, x, logits, route.routing, rest)
                return (
                    emit(together) if together else self._in_turn(experts, x, logits, route, rest)
                )
        raise _NoKernel

    def layer(self, layer: ops.Layer, values: list[Any], mix: Callable[..., mx.array]) -> mx.array:
        for op, places in layer.instructions:
            inputs = [values[at] for at in places]
            values.append(mix(*inputs) if op is layer.mixer else self._stateless(op, *inputs))
        return values[-1]


def attending(layer: ops.Layer, form: Form, access: CacheAccess, whole: bool) -> Lowered | None:
    """The `whole` layer, or only its attention, from q, k and v."""
    assert isinstance(layer.mixer, ops.Attend)
    attention, emitter = layer.mixer.attention, _Emitter()
    results: list[mx.array] = []
    shape = form.shape if whole else (*form.shape[:2], attention.heads.width)

    def own_input() -> list[mx.array]:
        own = form.layer_input
        return [noise(own, form.dtype, 1, lazy=True)] if whole and own else []

    def mix(qkv: mx.array) -> mx.array:
        y = emitter.emit(attend_new(qkv, attention, access, reading))
        results.extend(emitter.launches[-2].promised[2:])
        return y

    def noisy() -> list[mx.array]:
        return [*example(attention, access, shape, form.dtype).arrays.values(), *own_input()]

    x, extra = noise(shape, form.dtype, lazy=True), own_input()
    reading = example(attention, access, shape, form.dtype)
    try:
        y = emitter.layer(layer, [None, x, extra[0] if extra else None], mix) if whole else mix(x)
    except _NoKernel:
        return None
    return Lowered(emitter.launches, x, [*reading.arrays.values(), *extra], y, results, noisy)


def recurrent(layer: ops.Layer, form: Form, states: Iterable[mx.array]) -> Lowered | None:
    assert isinstance(layer.mixer, ops.Recur)
    rule, emitter = layer.mixer.rule, _Emitter()
    results: list[mx.array] = []
    kinds = [(array.shape, array.dtype) for array in states]

    def noisy() -> list[mx.array]:
        return [noise(*kind, lazy=True) for kind in kinds]

    def mix(*projected: mx.array) -> mx.array:
        y, *after = emitter.emit(delta_net.delta_rule(rule, *given, *projected))
        results.extend([*after, *projected] if form.shape[1] > 1 else after)
        return y

    x, given = noise(form.shape, form.dtype, lazy=True), noisy()
    try:
        y = emitter.layer(layer, [None, x, None], mix)
    except _NoKernel:
        return None
    return Lowered(emitter.launches, x, given, y, results, noisy)


def head(table: Table, norm: Norm, form: Form) -> Lowered | None:
    if not (launches := tables.unembed(x := noise(form.shape, form.dtype, lazy=True), table, norm)):
        return None
    logits = launches[-1].promised[0]
    return Lowered([*launches], x, [], logits, [logits], list)
