"""A step's layers in one C call, which appends to dense caches in place.

For any other attention, C stops before it, Python runs it, and C goes on from there.
"""

import ctypes
import itertools
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from ...cache import dense, recurrent
from ...kernels import Attention, DeltaRule, Heads
from ...kernels.cpu import library
from ...kernels.cpu.buffers import Pins, address, output
from ...program import interpreter, ops
from ...program.interpreter import LayerCall
from .layers import Lowered, lower

_FIELDS = 14  # of a `layer_step`
_NO_VALUES, _NO_CACHE = (0,) * 4, (0,) * 6


def _lowered(call: LayerCall, x: mx.array) -> Lowered | None:
    own, memo = call.layer_input, call.layer.memo
    if (key := ("cpu", x.shape[2], 0 if own is None else own.shape[2])) not in memo:
        memo[key] = lower(call.layer, *key[1:])
    return memo[key]


def _cache_fits(cache: Any, heads: Heads, batch: int) -> bool:
    if type(cache) is not KVCache or cache.empty():
        return False
    keys, values = cache.keys, cache.values
    shape = batch, heads.keys, keys.shape[2], heads.size
    return keys.shape == values.shape == shape and keys.dtype == values.dtype == mx.float32


def _recurs_in_c(call: LayerCall, rule: DeltaRule, batch: int) -> bool:
    return tuple(x.shape for x in call.cache.cache) == rule.state_shapes(batch)


class _Step:
    """Gathers what C is to do to a copy of the stream."""

    def __init__(self, x: mx.array) -> None:
        self._pin, self._waiting, self._tokens = Pins(), array("Q"), x.shape[:2]
        self._stream, self._at = output(x.shape)
        ctypes.memmove(self._at, self._pin(x) or 0, x.nbytes)

    def finish(self) -> mx.array:
        start, count = self._waiting.buffer_info()
        library.native().mh_decode(start, count // _FIELDS, self._at, *self._tokens)
        del self._waiting[:]
        return self._stream

    def _given(self, layer: ops.Layer, lowered: Lowered) -> tuple[list[mx.array], list[int]]:
        """Room for the mixer's inputs, and three addresses."""
        inputs = layer.instructions[layer.mixer_at].inputs
        given = [output((*self._tokens, lowered.widths[at]))[0] for at in inputs]
        return given, [self._pin(x) or 0 for x in given] + [0] * (3 - len(given))

    def _attend(self, call: LayerCall, attention: Attention) -> tuple[int, ...] | None:
        """None if Python must."""
        cache, heads, (batch, length) = call.cache, attention.heads, self._tokens
        plain = call.query_scale is None and attention.sinks is None and heads.rope_is_described
        if not plain or call.layer.shares_kv or isinstance(call.mask, mx.array):
            return None
        kind = batch, heads.keys, heads.size
        if (fields := dense.continued(cache, length, kind)) is None:
            if not _cache_fits(cache, heads, batch):
                return None
            _, free = dense.reserve(cache, length)
            mx.eval(keys := cache.keys, values := cache.values)
            fields = *_NO_VALUES, address(keys), address(values), 0, 0, keys.shape[2]
            dense.commit(cache, free, notes={kind: fields})
        return *fields, cache.offset - length

    def _recur(self, call: LayerCall, rule: DeltaRule, lowered: Lowered) -> tuple[int, ...]:
        (given, addresses), before = self._given(call.layer, lowered), call.cache.cache
        states = [self._pin(x) or 0 for x in before]
        after, rooms = zip(*(output(x.shape) for x in before), strict=True)
        recurrent.commit_step(call.cache, after, rule, given)
        return *addresses, 0, *states, *rooms, 0, 0

    def add(self, call: LayerCall, lowered: Lowered) -> None:
        layer, mixer, batch = call.layer, call.layer.mixer, self._tokens[0]
        first, own = 0, self._pin(call.layer_input) or 0
        if isinstance(mixer, ops.Attend):
            fields = self._attend(call, mixer.attention)
        else:
            fits = _recurs_in_c(call, mixer.rule, batch)
            fields = self._recur(call, mixer.rule, lowered) if fits else None
        if fields is None:
            given, addresses = self._given(layer, lowered)
            self._waiting.extend(
                (lowered.address, 0, layer.mixer_at, own, *addresses, 0, *_NO_CACHE)
            )
            self.finish()
            first, mixed = layer.mixer_at + 1, interpreter.mix(call, given)
            width = lowered.widths[ops.FIRST_RESULT + layer.mixer_at]
            fields = *addresses, self._pin(mixed.reshape(*self._tokens, width)) or 0, *_NO_CACHE
        self._waiting.extend((lowered.address, first, len(layer.instructions), own, *fields))


def run_layers(calls: Sequence[LayerCall], x: mx.array) -> mx.array:
    if x.dtype != mx.float32:
        return interpreter.run_layers(calls, x)
    lowered = zip(calls, map(partial(_lowered, x=x), calls), strict=True)
    for in_c, run in itertools.groupby(lowered, lambda pair: pair[1] is not None):
        if not in_c:
            x = interpreter.run_layers([call for call, _ in run], x)
            continue
        step = _Step(x)
        for call, its in run:
            assert its is not None
            step.add(call, its)
        x = step.finish()
    return x
