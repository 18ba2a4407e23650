"""A layer as compiled graphs, one on each side of its cache.

This is Metal's lowering. CUDA takes it for a layer that its megakernel cannot run.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from .. import kernels
from ..cache import recurrent
from ..kernels.gpu.launches import offsets_of
from ..kernels.tracing import inference_graph
from ..program import interpreter, ops
from ..program.interpreter import LayerCall, after_mixer, before_mixer


def graph(layer: ops.Layer, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of the layer and some arrays, compiled once."""
    if function not in layer.memo:
        layer.memo[function] = inference_graph(
            partial(function, replace(layer))
        )  # a copy, or a cycle
    return layer.memo[function]


def _before_cache(layer: Any, x: mx.array, offsets: mx.array) -> tuple[mx.array, ...]:
    (qkv,) = before_mixer(layer, x)
    return qkv, *kernels.split_heads(qkv, layer.mixer.attention.heads, offsets)


def _recur(layer: Any, x: mx.array, *states: mx.array) -> tuple[mx.array, ...]:
    given = before_mixer(layer, x)
    mixed, *after = kernels.delta_rule(layer.mixer.rule, *states, *given)
    return after_mixer(layer, x, given[0], mixed, None), *after, *given


def run_layer(call: LayerCall, x: mx.array) -> mx.array:
    layer, mixer = call.layer, call.layer.mixer
    if isinstance(mixer, ops.Recur):
        y, *rest = graph(layer, _recur)(x, *recurrent.states(call.cache, mixer.rule, x))
        recurrent.commit_step(call.cache, rest[:2], mixer.rule, rest[2:])
        return y
    if not mixer.attention.heads.rope_is_described:  # it may need the offset as a number
        return interpreter.run_layer(call, x)
    qkv, *heads = graph(layer, _before_cache)(x, offsets_of(call.offset))
    attended = interpreter.attend(mixer.attention, call, *heads)
    return graph(layer, after_mixer)(x, qkv, attended, call.layer_input)


def run_layers(calls: Sequence[LayerCall], x: mx.array) -> mx.array:
    for call in calls:
        x = run_layer(call, x)
    return x
