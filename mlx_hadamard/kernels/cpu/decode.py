"""A decoding step as one C call, which appends to mlx-lm's `KVCache` in place."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from .. import appending
from ..operands import DecoderLayer, Mask
from . import library, structs
from .buffers import Pins, output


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
    if not layer.projections or not _runs_in_c(layer):
        return None
    pin = Pins()
    if appending.claimed(cache, cache.offset) and _fits(layer, x, cache):
        assert kernels is not None
        y, out = output(x.shape)
        buffers = pin(cache.keys), pin(cache.values), cache.keys.shape[2]
        kernels.mh_decode(structs.decoder_layer(layer), pin(x), out, len(x), *buffers, cache.offset)
        cache.offset += 1
    else:
        y = layer.steps(x, mask, cache)
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
    appending.claim(cache, cache.offset)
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
