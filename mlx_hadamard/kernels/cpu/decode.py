"""A decoding step as one C call, which appends to mlx-lm's `KVCache` in place.

Going through MLX to update the cache costs more than the layer's arithmetic. But other arrays may
share the cache's buffers: a deep copy, or a saved state. All that they can read lies below the
furthest position that was ever written. So a step writes in place only at that position, and only
for the cache object that last wrote there. Other steps go through MLX, which copies if it must.
"""

import weakref
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from ..operands import DecoderLayer, Mask
from . import library, structs
from .buffers import Pins, output

_last_writes: weakref.WeakKeyDictionary[KVCache, tuple[Any, Any, int]] = weakref.WeakKeyDictionary()


def _appends(cache: KVCache) -> bool:
    if cache not in _last_writes:
        return False
    keys, values, offset = _last_writes[cache]
    return keys() is cache.keys and values() is cache.values and offset == cache.offset


def _runs_in_c(layer: DecoderLayer) -> bool:
    if "runs in C" not in layer.memo:
        layer.memo["runs in C"] = all(
            structs.readable(matrix) and not (matrix.input_scheme and matrix.input_scheme.minifloat)
            for matrix in (projection.matrix for projection in layer.projections)
        )
    return layer.memo["runs in C"]


def decode(layer: DecoderLayer, x: mx.array, mask: Mask, cache: Any) -> mx.array | None:
    heads, kernels = layer.heads, library.load()
    if type(cache) is not KVCache or mask is not None or x.dtype != mx.float32 or not x.size:
        return None
    if heads.rope is not None and heads.frequencies is None:
        return None
    if not _runs_in_c(layer):
        return None
    pin = Pins()
    if _appends(cache) and _fits(layer, x, cache):
        assert kernels is not None
        y, out = output(x.shape)
        buffers = pin(cache.keys), pin(cache.values), cache.keys.shape[2]
        kernels.mh_decode(structs.decoder_layer(layer), pin(x), out, len(x), *buffers, cache.offset)
        cache.offset += 1
    else:
        y = layer.steps(x, mask, cache)
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
    _last_writes[cache] = weakref.ref(cache.keys), weakref.ref(cache.values), cache.offset
    return y


def _fits(layer: DecoderLayer, x: mx.array, cache: KVCache) -> bool:
    batch, _, width = x.shape
    capacity = cache.keys.shape[2]
    return (
        cache.offset < capacity
        and width == layer.projections[0].matrix.shape[1]
        and cache.keys.shape
        == cache.values.shape
        == (batch, layer.heads.keys, capacity, layer.heads.size)
        and cache.keys.dtype == cache.values.dtype == mx.float32
    )
