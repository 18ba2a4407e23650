"""A decoding step as one C call, which appends to mlx-lm's `KVCache` in place.

Going through MLX to update the cache costs more than the block's arithmetic. But other arrays may
share the cache's buffers: a deep copy, or a saved state. All that they can read lies below the
furthest position that was ever written. So a step writes in place only at that position, and only
for the cache object that last wrote there. Other steps go through MLX, which copies if it must.
"""

import weakref
from typing import TYPE_CHECKING, Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from ..operands import Mask
from . import library, structs
from .buffers import Pins, output

if TYPE_CHECKING:
    from ..block import Block


_last_writes: weakref.WeakKeyDictionary[KVCache, tuple[Any, Any, int]] = weakref.WeakKeyDictionary()


def _appends(cache: KVCache) -> bool:
    if cache not in _last_writes:
        return False
    keys, values, offset = _last_writes[cache]
    return keys() is cache.keys and values() is cache.values and offset == cache.offset


def decode(block: "Block", x: mx.array, mask: Mask, cache: Any) -> mx.array | None:
    heads, kernels = block.heads, library.load()
    if type(cache) is not KVCache or mask is not None or x.dtype != mx.float32 or not x.size:
        return None
    if heads.rope is not None and heads.frequencies is None:
        return None
    if any(p.matrix.input_grid and p.matrix.input_grid.minifloat for p in block.projections or ()):
        return None
    pin = Pins()
    if _appends(cache) and _fits(block, x, cache):
        assert kernels is not None
        y, out = output(x.shape)
        buffers = pin(cache.keys), pin(cache.values), cache.keys.shape[2]
        kernels.mh_decode(structs.block(block), pin(x), out, len(x), *buffers, cache.offset)
        cache.offset += 1
    else:
        y = block.forward(x, mask, cache)
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
    _last_writes[cache] = weakref.ref(cache.keys), weakref.ref(cache.values), cache.offset
    return y


def _fits(block: "Block", x: mx.array, cache: KVCache) -> bool:
    assert block.projections is not None
    batch, _, width = x.shape
    capacity = cache.keys.shape[2]
    return (
        cache.offset < capacity
        and width == block.projections[0].matrix.shape[1]
        and cache.keys.shape
        == cache.values.shape
        == (batch, block.heads.keys, capacity, block.heads.size)
        and cache.keys.dtype == cache.values.dtype == mx.float32
    )
