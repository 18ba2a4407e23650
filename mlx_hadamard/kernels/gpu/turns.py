"""The caches' turns in a chain: the arrays and numbers that they give, and what they take back.

This runs for every layer of every token, and on a fast GPU it is what limits decoding.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import BatchKVCache, BatchRotatingKVCache, KVCache, RotatingKVCache

from .. import appending
from ..operands import MOST_PRECISE, STEP, Attention, CachedTokens, Visit, affine_matrix
from .attend import Access
from .chain import Shape
from .launches import packed_inputs
from .recording import Input

Arrays = Iterator[mx.array]
_access = functools.cache(Access)
# For each kind of cache, the attribute that says where it writes next.
_POSITIONS = {
    KVCache: "offset",
    BatchKVCache: "_idx",
    RotatingKVCache: "_idx",
    BatchRotatingKVCache: "_idx",
}


def _packs_now(cache: Any) -> bool:
    """Whether this step's kernel is to pack the oldest precise tokens."""
    keys = cache.settled[0]
    due = cache.offset + 1 - keys.length == MOST_PRECISE
    return due and keys.length < keys.packed.weight.shape[2] and cache.owns_buffers()


def _packed_access(visit: Visit, attention: Attention, x: Input) -> Access | None:
    cache = visit.cache
    if not (sides := cache.settled) or not sides[0].length or visit.mask is not None:
        return None
    (keys, values), (batch, heads, _, size) = sides, sides[0].precise.shape
    if (batch, heads, size) != (x.shape[0], attention.heads.keys, attention.heads.size):
        return None
    if attention.lends or not x.dtype == keys.precise.dtype == values.precise.dtype:
        return None
    packing = keys.scheme.bits, values.scheme.bits, keys.scheme.group_size
    renewed = not cache.own_room() or _packs_now(cache)
    return _access(False, False, visit.query_scale is not None, renewed, packing)


def access_of(visit: Visit, attention: Attention, x: Input) -> Access | None:
    """None if the kernel cannot serve this cache or this mask."""
    cache, mask, heads = (visit.lender or visit).cache, visit.mask, attention.heads
    if (kind := type(cache)) not in _POSITIONS:
        return _packed_access(visit, attention, x) if hasattr(visit.cache, "settled") else None
    if (keys := cache.keys) is None:
        return None
    batch, shape, values, offset = x.shape[0], keys.shape, cache.values, cache.offset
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
    return _access(mask is not None, per_row, scale is not None, full)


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


class Turns:
    """Each cache gives its arrays and numbers in the order of `attend.example`."""

    def __init__(self, x: mx.array, result: Shape) -> None:
        self.given, self.shapes = [x], [result]
        self.scalars: list[int] = []
        self._written: list[mx.array] = []  # in place
        # Each takes its share of the chain's results, and of the arrays that are written in place.
        self._endings: list[Callable[[Arrays, Arrays], None]] = []
        self._lent: dict[Visit, tuple[int, int, int, Any]] = {}

    def _read(self, visit: Visit, written: int, length: int, capacity: int, offset: Any) -> None:
        mask, stride = visit.mask, 0
        if isinstance(mask, mx.array):
            if mask.shape[-1] != length:
                mask = mx.broadcast_to(mask, (*mask.shape[:-1], length))
            self.given.append(mask)
            stride = length * (mask.size > length)
        if visit.query_scale is not None:
            self.given.append(visit.query_scale)
        if not isinstance(offset, int):
            self.given.append(offset)
            self.shapes.append(offset.shape)
        self.scalars += written, length, capacity, offset if isinstance(offset, int) else 0, stride

    def plain(self, visit: Visit, access: Access, lends: bool) -> None:
        cache, per_row = visit.cache, access.offset_per_row
        offset = copy.copy(cache.offset) if per_row else cache.offset  # `+=` may change the array
        written, length = _reserve(cache, access)
        buffers, shape = (cache.keys, cache.values), cache.keys.shape
        self.given += buffers
        if access.renewed:
            self.shapes += shape, shape
        else:
            self._written += buffers
        self._read(visit, written, length, shape[2], offset)
        if lends:
            self._lent[visit] = written, length, shape[2], offset

        def end(made: Arrays, in_place: Arrays) -> None:
            source = made if access.renewed else in_place
            cache.keys, cache.values = next(source), next(source)
            if per_row:
                cache.offset = next(made)
            appending.claim(cache, written + 1)
            if lends:
                visit.seen = cache.keys[:, :, :length], cache.values[:, :, :length], offset

        self._endings.append(end)

    def borrowed(self, visit: Visit, access: Access, lender: Visit) -> None:
        """The chain itself passes on the keys and values."""

        def end(made: Arrays, _: Arrays) -> None:
            next(made)  # the offsets, which the lender has too

        self._read(visit, *self._lent[lender])
        if access.offset_per_row:
            self._endings.append(end)

    def packed(self, visit: Visit, access: Access) -> None:
        """New arrays cost MLX more than the step does, so most steps append to earlier ones."""
        cache = visit.cache
        sides = cache.sides if access.renewed else cache.settled
        precise = [side.precise for side in sides] if access.renewed else cache.own_room()
        (batch, heads, capacity, size), far = precise[0].shape, sides[0].length
        near, packing = cache.offset - far, STEP * (access.renewed and _packs_now(cache))
        self.given += precise
        self.given += [*packed_inputs(*sides).values()][2:]
        self._read(visit, near, near + 1, capacity, cache.offset)
        self.scalars += far, sides[0].packed.weight.shape[2], packing
        if access.renewed:
            self.shapes += [(batch, heads, MOST_PRECISE, size)] * 2
        else:
            self._written += precise
        for side in sides if packing else ():
            parts = side.packed.parts
            self._written += side.offsets, side.packed.weight, parts["scales"], parts["biases"]

        def longer(side: CachedTokens, in_place: Arrays) -> CachedTokens:
            offsets, *arrays = (next(in_place) for _ in range(4))
            packed = affine_matrix(side.scheme, *arrays)
            return replace(side, packed=packed, offsets=offsets, length=far + packing)

        def end(made: Arrays, in_place: Arrays) -> None:
            source = made if access.renewed else in_place
            room = [next(source), next(source)]
            cache.appended([longer(side, in_place) for side in sides] if packing else sides, room)

        self._endings.append(end)

    def recurrent(self, visit: Visit) -> None:
        recent, state = arrays = visit.cache.cache
        self.given += arrays
        self.shapes += recent.shape, state.shape

        def end(made: Arrays, _: Arrays) -> None:
            arrays[:] = next(made), next(made)

        self._endings.append(end)

    def finish(self, results: Sequence[mx.array]) -> mx.array:
        y = next(made := iter(results))
        in_place = iter(mx.depends(self._written, [y]) if self._written else ())
        for end in self._endings:
            end(made, in_place)
        return y
