"""A cache's turn in a chain: the arrays and numbers that it gives, and what it takes back."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import BatchKVCache, BatchRotatingKVCache, KVCache, RotatingKVCache

from .. import appending
from ..operands import FIRST, RECENT, STEP, Attention, Visit
from .attend import Access
from .chain import Shape
from .launches import packed_inputs

# For each kind of cache, the attribute that says where it writes next.
_POSITIONS = {
    KVCache: "offset",
    BatchKVCache: "_idx",
    RotatingKVCache: "_idx",
    BatchRotatingKVCache: "_idx",
}


class Turn(NamedTuple):
    """In the order of `attend.example`. `finish` takes the chain's output, and the results."""

    given: list[mx.array]
    scalars: tuple[int, ...]
    shapes: list[Shape]
    finish: Callable[..., None]


def _packed_access(visit: Visit, attention: Attention, x: mx.array) -> Access | None:
    if not (sides := visit.cache.sides) or not sides[0].length or visit.mask is not None:
        return None
    (batch, heads, _, size), scaled = sides[0].precise.shape, visit.query_scale is not None
    if (batch, heads, size) != (len(x), attention.heads.keys, attention.heads.size):
        return None
    if attention.lends or any(side.precise.dtype != x.dtype for side in sides):
        return None
    keys, values = (side.scheme for side in sides)
    return Access(False, False, scaled, True, (keys.bits, values.bits, keys.group_size))


def access_of(visit: Visit, attention: Attention, x: mx.array) -> Access | None:
    """None if the kernel cannot serve this cache or this mask."""
    cache, mask, heads = (visit.lender or visit).cache, visit.mask, attention.heads
    if (kind := type(cache)) not in _POSITIONS:
        return _packed_access(visit, attention, x) if hasattr(visit.cache, "sides") else None
    if (keys := cache.keys) is None:
        return None
    batch, shape, values, offset = len(x), keys.shape, cache.values, cache.offset
    if shape != values.shape or shape != (batch, heads.keys, shape[2], heads.size):
        return None
    if not x.dtype == keys.dtype == values.dtype:
        return None
    if mask is not None:
        if not isinstance(mask, mx.array) or mask.dtype != mx.bool_:
            return None
        if mask.shape[:-1] != (batch, 1, 1) and mask.size != mask.shape[-1]:
            return None
    per_row, scale = not isinstance(offset, int), visit.query_scale
    if per_row and (offset.shape != (batch,) or offset.dtype != mx.int32):
        return None
    if scale is not None and (scale.size != (batch if per_row else 1) or scale.dtype != x.dtype):
        return None
    full = kind is RotatingKVCache and cache.max_size == shape[2] <= offset and not visit.lender
    return Access(mask is not None, per_row, scale is not None, full)


def _reserve(cache: Any, access: Access) -> tuple[int, int]:
    """Advance the cache past a slot that a kernel may fill. Gives that, and the new length."""
    name, (batch, heads, capacity, size) = _POSITIONS[type(cache)], cache.keys.shape
    written = getattr(cache, name)
    if access.renewed:
        written, length = cache.keep if written == capacity else written, capacity
    elif (
        written < capacity
        and type(cache) is not BatchRotatingKVCache
        and appending.claimed(cache, written)
    ):
        length = written + 1
    else:
        blank = mx.zeros((batch, heads, 1, size), cache.keys.dtype)
        length = appending.update_and_fetch(cache, blank, -blank)[0].shape[2]
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
        return getattr(cache, name) - 1, length
    if not access.offset_per_row:
        cache.offset += 1
    setattr(cache, name, written + 1)
    return written, length


def _mask_and_scale(visit: Visit, length: int) -> tuple[list[mx.array], int]:
    """Those that there are, and the mask's stride."""
    mask, arrays = visit.mask, [] if visit.query_scale is None else [visit.query_scale]
    if not isinstance(mask, mx.array):
        return arrays, 0
    mask = mx.broadcast_to(mask, (*mask.shape[:-1], length))
    return [mask, *arrays], length * (mask.size > length)


def plain_turn(visit: Visit, access: Access, lends: bool) -> Turn:
    cache = visit.cache
    offset = copy.copy(cache.offset)  # a batch's cache changes its array with `+=`
    written, length = _reserve(cache, access)
    buffers, (others, stride) = [cache.keys, cache.values], _mask_and_scale(visit, length)
    shapes = [cache.keys.shape] * 2 if access.renewed else []

    def finish(y: mx.array, *results: mx.array) -> None:
        if access.offset_per_row:
            cache.offset = results[-1]
        cache.keys, cache.values = results[:2] if access.renewed else mx.depends(buffers, [y])
        appending.claim(cache, written + 1)
        if lends:
            visit.seen = cache.keys[:, :, :length], cache.values[:, :, :length], offset

    scalars = written, length, buffers[0].shape[2], 0 if access.offset_per_row else offset, stride
    if access.offset_per_row:
        return Turn([*buffers, *others, offset], scalars, [*shapes, offset.shape], finish)
    return Turn(buffers + others, scalars, shapes, finish)


def borrowed_turn(visit: Visit, access: Access, lent: Turn) -> Turn:
    """The chain itself passes on the keys and values."""
    others, stride = _mask_and_scale(visit, lent.scalars[1])
    offsets = lent.given[-1:] if access.offset_per_row else []
    scalars = *lent.scalars[:-1], stride
    return Turn(others + offsets, scalars, [x.shape for x in offsets], lambda *_: None)


def packed_turn(visit: Visit) -> Turn:
    cache, sides = visit.cache, visit.cache.sides
    (batch, heads, near, size), far = sides[0].precise.shape, sides[0].length
    room, due = sides[0].packed.weight.shape[2], near + 1 == FIRST + STEP + RECENT
    packing = STEP if due and far < room and cache.owns_buffers() else 0

    def finish(y: mx.array, *precise: mx.array) -> None:
        new = [replace(side, precise=x) for side, x in zip(sides, precise, strict=True)]
        for index, side in enumerate(new if packing else ()):
            offsets, *arrays = mx.depends([side.offsets, *side.packed.tensors.values()], [y])
            packed = side.packed.with_tensors(dict(zip(side.packed.tensors, arrays, strict=True)))
            new[index] = replace(side, packed=packed, offsets=offsets, length=far + packing)
        cache.advance(new)

    given = [*packed_inputs(*sides).values(), *_mask_and_scale(visit, 0)[0]]
    scalars = near, near + 1, near, cache.offset, 0, far, room, packing
    return Turn(given, scalars, [(batch, heads, near + 1 - packing, size)] * 2, finish)


def recurrent_turn(visit: Visit) -> Turn:
    cache = visit.cache

    def finish(_: mx.array, *results: mx.array) -> None:
        cache[0], cache[1] = results

    return Turn([cache[0], cache[1]], (), [cache[0].shape, cache[1].shape], finish)
