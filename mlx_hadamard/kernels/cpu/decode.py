"""A decoder layer's step as one C call, which appends to mlx-lm's `KVCache` in place."""

from collections.abc import Sequence

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from .. import appending, reference_steps
from ..operands import AttendingLayer, Visit
from . import library, structs
from .buffers import Pins, output


def _runs_in_c(layer: AttendingLayer) -> bool:
    if "runs in C" not in layer.memo:
        heads, plain = layer.attention.heads, layer.plain
        layer.memo["runs in C"] = (
            plain is not None
            and (heads.rope is None or heads.frequencies is not None)
            and all(
                structs.readable(x) and not (x.input_scheme and x.input_scheme.minifloat)
                for x in (projection.matrix for projection in plain.projections)
            )
        )
    return layer.memo["runs in C"]


def _fits(layer: AttendingLayer, x: mx.array, cache: KVCache) -> bool:
    (batch, _, width), heads, shape = x.shape, layer.attention.heads, cache.keys.shape
    return (
        cache.offset < shape[2]
        and layer.plain is not None
        and width == layer.plain.projections[0].matrix.shape[1]
        and shape == cache.values.shape == (batch, heads.keys, shape[2], heads.size)
        and cache.keys.dtype == cache.values.dtype == mx.float32
    )


def _through(visit: Visit, x: mx.array) -> mx.array:
    layer, cache, kernels = visit.layer, visit.cache, library.load()
    usual = type(cache) is KVCache and visit.mask is None and visit.query_scale is None
    if not (usual and isinstance(layer, AttendingLayer) and _runs_in_c(layer)):
        return reference_steps.decode([visit], x)
    if kernels and appending.claimed(cache, cache.offset) and _fits(layer, x, cache):
        pin, (y, out) = Pins(), output(x.shape)
        buffers = pin(cache.keys), pin(cache.values), cache.keys.shape[2]
        kernels.mh_decode(structs.decoder_layer(layer), pin(x), out, len(x), *buffers, cache.offset)
        cache.offset += 1
    else:
        y = layer.steps.decode(x, visit)
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
    appending.claim(cache, cache.offset)
    return y


def decode(visits: Sequence[Visit], x: mx.array) -> mx.array | None:
    if x.dtype != mx.float32 or not x.size:
        return None
    for visit in visits:
        x = _through(visit, x)
    return x
