"""All the layers of usual attention and an MLP in one C call, which appends to caches in place."""

import itertools
from array import array
from collections.abc import Sequence
from functools import partial

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from ..cache import dense
from ..kernels.cpu import library, structs
from ..kernels.cpu.buffers import Pins, address, output
from ..program import interpreter
from ..program.interpreter import LayerCall
from ..program.ops import NONE, STREAM, Attend, Layer, Linear, NormedSum

_ATTENDS = (Linear, (STREAM, NONE)), (Attend, (3,))
# The wirings that C knows. In the second, the MLP reads the layer's input.
_SEQUENTIAL = *_ATTENDS, (Linear, (4, STREAM)), (Linear, (5, NONE)), (Linear, (6, 5))
_PARALLEL = *_ATTENDS, (Linear, (4, STREAM)), (Linear, (STREAM, NONE)), (Linear, (6, 5))
_POST_NORMED = (
    *_ATTENDS,
    *((Linear, (4, NONE)), (NormedSum, (5, STREAM))),
    *((Linear, (6, NONE)), (Linear, (7, NONE)), (NormedSum, (8, 6))),
)


def _lower(layer: Layer) -> structs.DecoderLayer | None:
    wiring = tuple((type(op), inputs) for op, inputs in layer.instructions)
    if wiring not in (_SEQUENTIAL, _PARALLEL, _POST_NORMED) or layer.shares_kv:
        return None
    assert isinstance(layer.mixer, Attend)
    attention, heads = layer.mixer.attention, layer.mixer.attention.heads
    projections = [op.projection for op, _ in layer.instructions if isinstance(op, Linear)]
    norms = [op.norm for op, _ in layer.instructions if isinstance(op, NormedSum)]
    if not heads.usual or not heads.rope_is_described or attention.sinks is not None:
        return None
    for matrix in (each.matrix for each in projections):
        if not structs.readable(matrix) or (matrix.input_scheme and matrix.input_scheme.minifloat):
            return None
    if any(norm.sum_factor is not None for norm in norms):
        return None
    return structs.DecoderLayer(attention, projections, norms, parallel=wiring == _PARALLEL)


def _runs_in_c(call: LayerCall, x: mx.array) -> bool:
    cache, memo = call.cache, call.layer.memo
    if "cpu" not in memo:
        memo["cpu"] = _lower(call.layer)
    if (lowered := memo["cpu"]) is None or type(cache) is not KVCache or cache.empty():
        return False
    heads, shape = lowered.attention.heads, cache.keys.shape
    return (
        not isinstance(call.mask, mx.array)  # none, or the causal one
        and call.query_scale is None
        and x.shape[2] == lowered.projections[0].matrix.shape[1]
        and shape == cache.values.shape == (len(x), heads.keys, shape[2], heads.size)
        and x.dtype == cache.keys.dtype == cache.values.dtype == mx.float32
    )


def _in_c(calls: list[LayerCall], x: mx.array) -> mx.array:
    pin, (y, out), native = Pins(), output(x.shape), library.load()
    assert native is not None
    batch, length, _ = x.shape
    slots, steps = [dense.reserve(call.cache, count=length)[0] for call in calls], array("Q")
    mx.eval([(call.cache.keys, call.cache.values) for call in calls])
    for call, slot in zip(calls, slots, strict=True):
        layer = structs.decoder_layer(call.layer.memo["cpu"]) or 0
        keys, values = call.cache.keys, call.cache.values
        steps.extend((layer, address(keys), address(values), keys.shape[2], slot))
        dense.commit(call.cache, slot + length - 1, keys, values)
    native.mh_decode(steps.buffer_info()[0], len(calls), pin(x), out, batch, length)
    return y


def run_layers(calls: Sequence[LayerCall], x: mx.array) -> mx.array:
    for in_c, run in itertools.groupby(calls, partial(_runs_in_c, x=x)):
        x = (_in_c if in_c else interpreter.run_layers)(list(run), x)
    return x
