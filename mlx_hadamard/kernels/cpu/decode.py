"""Each decoder layer's step as one C call, which appends to mlx-lm's `KVCache` in place."""

import itertools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from .. import appending, reference_steps
from ..operands import AttendingLayer, Visit
from . import library, structs
from .buffers import Pins, address, output


def _width_in_c(layer: AttendingLayer) -> int | None:
    """Of its input, if C can run the layer."""
    heads, plain = layer.attention.heads, layer.plain
    if plain is None or (heads.rope is not None and heads.frequencies is None):
        return None
    matrices = [projection.matrix for projection in plain.projections]
    if any(x.input_scheme and x.input_scheme.minifloat for x in matrices):
        return None
    return matrices[0].shape[1] if all(map(structs.readable, matrices)) else None


def _is_usual(visit: Visit, width: int) -> bool:
    layer = visit.layer
    if type(visit.cache) is not KVCache or not isinstance(layer, AttendingLayer):
        return False
    if "width in C" not in layer.memo:
        layer.memo["width in C"] = _width_in_c(layer)
    return visit.mask is None and visit.query_scale is None and layer.memo["width in C"] == width


def _appends_in_place(visit: Any, batch: int, width: int) -> bool:
    if not _is_usual(visit, width) or not appending.claimed(cache := visit.cache, cache.offset):
        return False
    heads, shape = visit.layer.attention.heads, cache.keys.shape
    return (
        cache.offset < shape[2]
        and shape == cache.values.shape == (batch, heads.keys, shape[2], heads.size)
        and cache.keys.dtype == cache.values.dtype == mx.float32
    )


def _in_c(visits: list[Any], x: mx.array, kernels: Any) -> mx.array:
    pin, batch, (y, out) = Pins(), len(x), output(x.shape)
    source = pin(x)
    mx.eval([(visit.cache.keys, visit.cache.values) for visit in visits])
    for visit in visits:
        layer, cache = structs.decoder_layer(visit.layer), visit.cache
        buffers = address(cache.keys), address(cache.values), cache.keys.shape[2]
        kernels.mh_decode(layer, source, out, batch, *buffers, cache.offset)
        source, cache.offset = out, cache.offset + 1
        appending.claim(cache, cache.offset)
    return y


def _through_mlx(visit: Visit, x: mx.array) -> mx.array:
    y, cache = reference_steps.decode([visit], x), visit.cache
    if _is_usual(visit, x.shape[2]):
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
        appending.claim(cache, cache.offset)
    return y


def decode(visits: Sequence[Visit], x: mx.array) -> mx.array | None:
    if x.dtype != mx.float32 or not x.size:
        return None
    batch, _, width = x.shape
    for in_place, run in itertools.groupby(visits, lambda v: _appends_in_place(v, batch, width)):
        if in_place:
            x = _in_c(list(run), x, library.load())
        else:
            for visit in run:
                x = _through_mlx(visit, x)
    return x
