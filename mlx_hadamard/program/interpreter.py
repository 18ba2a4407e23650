"""Runs a program one operation at a time, on any number of tokens and sequences.

It is the reference for each back end's lowering, and it runs all prefill.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import scaled_dot_product_attention

from .. import kernels
from ..cache import dense, recurrent
from ..kernels import Attention, Mask, Norm, Table, mpsgraph
from . import ops
from .ops import Instruction, Layer, Program


@dataclass(eq=False, slots=True)
class HeadCall:
    """A head that a lowering may run with the last layer. It then sets the `logits`."""

    norm: Norm
    table: Table
    logits: mx.array | None = None

    def result(self, hidden: mx.array) -> mx.array:
        return (
            kernels.unembed(hidden, self.table, self.norm) if self.logits is None else self.logits
        )


@dataclass(eq=False, slots=True)
class LayerCall:
    """What a layer is run with in one step, besides the stream."""

    layer: Layer
    mask: Mask
    cache: Any
    query_scale: mx.array | None = None
    layer_input: mx.array | None = None
    kv_source: "LayerCall | None" = None
    shared: tuple[Any, ...] = ()  # its keys, values and offset, once it has run, if it shares them
    head: HeadCall | None = None

    @property
    def offset(self) -> Any:
        if self.kv_source:
            return self.kv_source.shared[2]
        return 0 if self.cache is None else self.cache.offset


RunLayers = Callable[[Sequence[LayerCall], mx.array], mx.array]


def _linear(op: ops.Linear, x: mx.array, residual: mx.array | None) -> mx.array:
    own = op.projection
    return kernels.linear(x, own.matrix, own.before, own.rotation, residual)


def _call(op: ops.Call, x: mx.array, residual: mx.array | None) -> mx.array:
    x = kernels.transform(x, op.before)
    y = mx.concatenate([module(x) for module in op.modules], axis=-1)
    return y if residual is None else y + residual


def _experts(op: ops.Experts, x: mx.array, route: tuple[mx.array, mx.array]) -> mx.array:
    return kernels.through_experts(x, route[1], (op.gate, op.up, op.down), op.function)


def _mpsgraph_gelu(op: ops.MPSGraphGelu, x: mx.array) -> mx.array:
    if not op.gated:
        return mpsgraph.gelu(x)
    gate, up = mx.split(x, 2, axis=-1)
    return mpsgraph.gelu(gate) * up


_STATELESS: dict[type, Callable[..., Any]] = {
    ops.Linear: _linear,
    ops.Call: _call,
    ops.Concatenate: lambda _, *parts: mx.concatenate(list(parts), axis=-1),
    ops.Gate: lambda op, gate, up: kernels.gated(gate, up, op.function, op.head_size),
    ops.NormedSum: lambda op, x, residual: kernels.normed_sum(x, op.norm, residual),
    ops.Route: lambda op, logits: kernels.route(logits, op.routing),
    ops.Experts: _experts,
    ops.Combine: lambda _, results, route, *rest: kernels.combine(results, route[0], *rest),
    ops.MPSGraphGelu: _mpsgraph_gelu,
}


def _execute(instructions: Sequence[Instruction], values: list[Any]) -> list[Any]:
    for op, inputs in instructions:
        values.append(_STATELESS[type(op)](op, *[values[at] for at in inputs]))
    return values


def before_mixer(layer: Layer, x: mx.array) -> list[mx.array]:
    """The inputs of the layer's attention or recurrence."""
    values = _execute(layer.instructions[: layer.mixer_at], [None, x, None])
    return [values[at] for at in layer.instructions[layer.mixer_at].inputs]


def after_mixer(
    layer: Layer, x: mx.array, given: mx.array, mixed: mx.array, layer_input: mx.array | None
) -> mx.array:
    """The layer's output. `given` is the mixer's first input, and `mixed` its result."""
    values = [None, x, layer_input, *[None] * layer.mixer_at, mixed]
    values[layer.instructions[layer.mixer_at].inputs[0]] = given
    return _execute(layer.instructions[layer.mixer_at + 1 :], values)[-1]


def attend(attention: Attention, call: LayerCall, q: mx.array, *new: mx.array) -> mx.array:
    """Over the cache and the `new` keys and values, which join it."""
    cache, mask, shares = call.cache, call.mask, call.layer.shares_kv
    q = q if call.query_scale is None else q * call.query_scale
    if call.kv_source:
        cache, (keys, values, _) = call.kv_source.cache, call.kv_source.shared
    elif hasattr(cache, "update_and_attend") and attention.sinks is None and not shares:
        return cache.update_and_attend(q, *new, attention.scale, mask, attention.softcap)
    else:
        offset = call.offset + 0 if shares else None  # a batch's cache changes its own array
        keys, values = new if cache is None else dense.update_and_fetch(cache, *new)
        call.shared = (keys, values, offset) if shares else ()
    if isinstance(keys, mx.array) and attention.sinks is None:
        return kernels.attention(q, keys, values, attention.scale, mask, attention.softcap)
    if attention.softcap:  # the keys are those of one of mlx-lm's quantized caches
        raise ValueError("Attention with capped scores cannot read a quantized cache.")
    y = scaled_dot_product_attention(q, keys, values, cache, attention.scale, mask, attention.sinks)
    return y.swapaxes(1, 2).flatten(-2)


def mix(call: LayerCall, given: Sequence[mx.array]) -> mx.array:
    """The layer's attention or recurrence, which advances its cache."""
    mixer, cache, length = call.layer.mixer, call.cache, given[0].shape[1]
    if isinstance(mixer, ops.Attend):
        heads = kernels.split_heads(given[0], mixer.attention.heads, call.offset)
        return attend(mixer.attention, call, *heads)
    states = recurrent.states(cache, mixer.rule, given[0])
    if recurrent.is_padded(cache, call.mask):
        padding: dict[str, Any] = {"mask": call.mask, "lengths": recurrent.lengths(cache)}
        mixed, *after = kernels.token_ops.delta_rule(mixer.rule, *states, *given, **padding)
        recurrent.commit(cache, after, length)
    else:
        mixed, *after = kernels.delta_rule(mixer.rule, *states, *given)
        recurrent.commit_step(cache, after, mixer.rule, given)
    return mixed


def run_layer(call: LayerCall, x: mx.array) -> mx.array:
    given = before_mixer(call.layer, x)
    return after_mixer(call.layer, x, given[0], mix(call, given), call.layer_input)


def run_layers(calls: Sequence[LayerCall], x: mx.array) -> mx.array:
    for call in calls:
        x = run_layer(call, x)
    return x


def _positions(cache: Any, length: int) -> mx.array:
    """(rows, length), with one row if all sequences have the same. Padding has position 0."""
    starts = mx.array(0 if cache is None else cache.offset).reshape(-1, 1)
    return mx.maximum(starts + mx.arange(length), 0)


def _query_scale(growth: ops.QueryGrowth | None, cache: Any, x: mx.array) -> mx.array | None:
    if growth is None or dense.longest(cache) + x.shape[1] <= growth.period:
        return None
    scale = 1 + growth.rate * mx.log(1 + _positions(cache, x.shape[1]) // growth.period)
    return scale[:, None, :, None].astype(x.dtype)


def _layer_inputs(op: ops.LayerInputs, tokens: mx.array, x: mx.array, count: int) -> list[Any]:
    looked_up = mx.unflatten(op.table(tokens), -1, (count, -1))
    projected = mx.unflatten(op.projection(x) * x.shape[-1] ** -0.5, -1, (count, -1))
    both = (op.norm(projected) + looked_up * looked_up.shape[-1] ** 0.5) * 2**-0.5
    return [both[:, :, index] for index in range(count)]


def _layer_calls(
    program: Program, tokens: mx.array, x: mx.array, caches: Sequence[Any]
) -> list[LayerCall]:
    """Layers of one kind have the mask of the first of them."""
    embedding, count = program.embedding, len(program.layers)
    own = embedding.layer_inputs
    inputs = _layer_inputs(own, tokens, x, count) if own else [None] * count
    scale = _query_scale(embedding.query_growth, caches[0], x)
    calls: list[LayerCall] = []
    masks: dict[object, Mask] = {}
    for layer, cache, layer_input in zip(program.layers, caches, inputs, strict=False):
        if layer.kv_source is not None:
            source = calls[layer.kv_source]
            calls.append(LayerCall(layer, source.mask, None, scale, layer_input, source))
            continue
        if (kind := (type(layer.mixer), layer.window)) not in masks:
            attends = isinstance(layer.mixer, ops.Attend)
            masks[kind] = (
                dense.mask(cache, x, layer.window) if attends else recurrent.mask(cache, x)
            )
        calls.append(LayerCall(layer, masks[kind], cache, scale, layer_input))
    return calls


def hidden_states(
    program: Program,
    tokens: mx.array,
    cache: Sequence[Any] | None = None,
    embeddings: mx.array | None = None,
    through: RunLayers = run_layers,
    head: HeadCall | None = None,
) -> mx.array:
    """The stream after the last layer, (batch, length, width). `embeddings` replace the table's."""
    op, caches = program.embedding, [*(cache or ()), *[None] * len(program.layers)]
    x = op.table(tokens) if embeddings is None else embeddings
    x = x if op.scale is None else x * op.scale
    if op.positions is not None:
        x = x + op.positions(_positions(caches[0], x.shape[1]))
    calls = _layer_calls(program, tokens, x, caches)
    for last in calls[-1:]:
        last.head = head
    return through(calls, x)


def capped(head: ops.Head, logits: mx.array) -> mx.array:
    return kernels.token_ops.capped(logits, head.softcap) if head.softcap else logits
