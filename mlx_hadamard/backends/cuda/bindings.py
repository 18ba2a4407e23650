"""The arrays and numbers that each cache gives a megakernel, and what it takes back.

This runs for every layer of every token, and on a fast GPU it is what limits decoding.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from ...cache import dense, recurrent
from ...cache.dense import Claim
from ...cache.packed import RotatedKVCache
from ...kernels.gpu.attend import CacheAccess
from ...kernels.gpu.launches import packed_inputs
from ...kernels.operands import MOST_PRECISE, STEP, Attention, CachedTokens, Heads, affine_matrix
from ...program.interpreter import HeadCall, LayerCall
from ...program.ops import Attend, Recur
from .instructions import Form, form_of
from .megakernel import Megakernel

Arrays = Iterator[mx.array]
_access = functools.cache(CacheAccess)
PLAIN = CacheAccess(masked=False, offset_per_row=False, query_scaled=False, renewed=False)


@dataclass(slots=True)
class _Appending:
    """What a packed cache gives the kernel, for as long as nothing else changes the cache."""

    layout: Hashable
    access: CacheAccess  # of a step that does not pack
    inputs: list[mx.array]  # unlike the cache's own arrays, these do not wait for the `writer`
    sides: list[CachedTokens]  # that hold the packed ones of those
    sizes: tuple[int, int, int]  # the room for precise tokens, the packed ones, and their room
    writer: mx.array | None = None  # the result of the latest step


def _layout(heads: Heads, x: Form) -> Hashable:
    """A cache's buffers that have served one step serve any with an equal layout."""
    return x, heads.keys, heads.size


def _packs_now(cache: Any) -> bool:
    """Whether this step's kernel is to pack the oldest precise tokens."""
    return cache.offset + 1 - cache.stored[0].length == MOST_PRECISE


def _packed_access(call: LayerCall, attention: Attention, x: Form) -> CacheAccess | None:
    cache, scaled = call.cache, call.query_scale is not None
    if not (sides := cache.stored) or not sides[0].length or call.mask is not None:
        return None
    if call.layer.shares_kv:
        return None
    last = cache.last_note()
    if last and last.layout == _layout(attention.heads, x) and last.access.query_scaled == scaled:
        return last.access._replace(renewed=True) if _packs_now(cache) else last.access
    (keys, values), (batch, heads, _, size) = sides, sides[0].precise.shape
    if (batch, heads, size) != (x.shape[0], attention.heads.keys, attention.heads.size):
        return None
    if not x.dtype == keys.precise.dtype == values.precise.dtype:
        return None
    packing = keys.scheme.bits, values.scheme.bits, keys.scheme.group_size
    renewed = last is None or _packs_now(cache)
    return _access(False, False, scaled, renewed, packing)


def claim_of(call: LayerCall, heads: Heads, x: Form) -> Claim | None:
    """If the access is `PLAIN`, to the buffers of the step before. Most are, and need no checks."""
    if call.query_scale is not None or isinstance(call.mask, mx.array) or call.layer.shares_kv:
        return None
    return dense.noted(call.cache, x.shape[1], _layout(heads, x))


def access_of(call: LayerCall, attention: Attention, x: Form) -> CacheAccess | None:
    """None if the kernel cannot serve this cache or this mask."""
    cache, mask, heads = (call.kv_source or call).cache, call.mask, attention.heads
    if x.shape[1] > 1:
        plain = type(call.cache) is KVCache and not call.layer.shares_kv
        if not plain or cache.empty() or isinstance(mask, mx.array) or call.query_scale is not None:
            return None
        mask = None  # the kernel is causal
    if not dense.has_slots(cache):
        return (
            _packed_access(call, attention, x) if isinstance(call.cache, RotatedKVCache) else None
        )
    keys = cache.keys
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
    per_row, scale = not isinstance(offset, int), call.query_scale
    if per_row and (offset.shape != (batch,) or offset.dtype != mx.int32):
        return None
    if scale is not None and (scale.size != (batch if per_row else 1) or scale.dtype != x.dtype):
        return None
    window = shape[2] if dense.is_full_window(cache) else 0
    renewed = window > 0 and not call.kv_source
    return _access(mask is not None, per_row, scale is not None, renewed, None, window)


class Bindings:
    """Each cache gives its arrays and numbers in the order of `attend.example`."""

    def __init__(self, x: mx.array) -> None:
        self._given, self._count = [x], x.shape[1]  # new tokens of each sequence
        self._form = form_of(x)
        self._scalars: list[int] = []
        self._claimed: list[tuple[Any, Claim]] = []
        self._awaited: dict[int, mx.array] = {}
        # Each gets the layers' output, and takes its share of the kernel's other results.
        self._endings: list[Callable[[mx.array, Arrays], None]] = []
        self._shared: dict[LayerCall, tuple[int, int, int, Any]] = {}

    def _read(self, call: LayerCall, written: int, length: int, capacity: int, offset: Any) -> None:
        mask, stride = call.mask, 0
        if isinstance(mask, mx.array):
            if mask.shape[-1] != length:
                mask = mx.broadcast_to(mask, (*mask.shape[:-1], length))
            self._given.append(mask)
            stride = length * (mask.size > length)
        if call.query_scale is not None:
            self._given.append(call.query_scale)
        if not isinstance(offset, int):
            self._given.append(offset)
        self._scalars += written, length, capacity, offset if isinstance(offset, int) else 0, stride

    def _layout(self, call: LayerCall) -> Hashable:
        assert isinstance(call.layer.mixer, Attend)
        return _layout(call.layer.mixer.attention.heads, self._form)

    def claimed(self, cache: Any, claim: Claim) -> None:
        self._given += claim.buffers
        self._scalars += claim.free, claim.free + self._count, claim.capacity, claim.free, 0
        if (writer := claim.writer) is not None:
            self._awaited[id(writer)] = writer
        self._claimed.append((cache, claim))

    def dense(self, call: LayerCall, access: CacheAccess) -> None:
        notes = {self._layout(call): None}
        cache, per_row = call.cache, access.offset_per_row
        offset = copy.copy(cache.offset) if per_row else cache.offset  # `+=` may change the array
        written, length = dense.reserve(cache, self._count, access.renewed, self._awaited)
        free = written + self._count  # an ending that held `self` would be a cycle
        self._given += cache.keys, cache.values
        self._read(call, written, length, capacity := cache.keys.shape[2], offset)
        if call.layer.shares_kv:
            self._shared[call] = written, length, capacity, offset

        def end(y: mx.array, made: Arrays) -> None:
            if access.renewed:
                cache.keys, cache.values = next(made), next(made)
            dense.commit(cache, free, None if access.renewed else y, notes)
            if per_row:
                cache.offset = next(made)
            if call.layer.shares_kv:
                call.shared = cache.keys[:, :, :length], cache.values[:, :, :length], offset

        self._endings.append(end)

    def shared(self, call: LayerCall, access: CacheAccess, source: LayerCall) -> None:
        """The megakernel itself passes on the keys and values."""

        def end(_: mx.array, made: Arrays) -> None:
            next(made)  # the offsets, which the source has too

        self._read(call, *self._shared[source])
        if access.offset_per_row:
            self._endings.append(end)

    def packed(self, call: LayerCall, access: CacheAccess) -> None:
        """New arrays cost MLX more than the step does, so most steps append to earlier ones."""
        if packing := STEP * _packs_now(cache := call.cache):
            cache.reserve_step()
        if (own := cache.last_note()) is None:
            sides = cache.sides
            inputs = [*packed_inputs(*sides).values()]
            sizes = sides[0].precise.shape[2], sides[0].length, sides[0].packed.weight.shape[2]
            own = _Appending(
                self._layout(call), access._replace(renewed=False), inputs, sides, sizes
            )
        else:
            self._awaited[id(own.writer)] = own.writer
        capacity, far, most = own.sizes
        self._given += own.inputs
        self._read(call, near := cache.offset - far, near + 1, capacity, cache.offset)
        self._scalars += far, most, packing

        def longer(side: CachedTokens, y: mx.array) -> CachedTokens:
            offsets, *arrays = mx.depends([side.offsets, *side.packed.tensors.values()], y)
            packed = affine_matrix(side.scheme, *arrays)
            return CachedTokens(side.precise, packed, offsets, side.multiplier, far + packing)

        def end(y: mx.array, made: Arrays) -> None:
            if access.renewed:
                own.inputs[:2] = next(made), next(made)
                own.sizes = MOST_PRECISE, far + packing, most
            own.writer, room = y, [mx.depends(own.inputs[0], y), mx.depends(own.inputs[1], y)]
            cache.appended(
                [longer(x, y) for x in own.sides] if packing else cache.stored, room, own
            )

        self._endings.append(end)

    def recurrent(self, call: LayerCall, results: int) -> None:
        """The kernel has so many `results` for it: two states, and what a step is redone from."""
        cache, mixer = call.cache, call.layer.mixer
        assert isinstance(mixer, Recur)
        self._given += cache.cache

        def end(_: mx.array, made: Arrays) -> None:
            recent, state, *projected = itertools.islice(made, results)
            if projected:
                recurrent.commit_step(cache, (recent, state), mixer.rule, projected)
            else:
                cache.cache[:] = recent, state

        self._endings.append(end)

    def layer_input(self, x: mx.array) -> None:
        self._given.append(x)

    def head(self, call: HeadCall) -> None:
        def end(_: mx.array, made: Arrays) -> None:
            call.logits = next(made)

        self._endings.append(end)

    def run(self, kernel: Megakernel) -> mx.array:
        if self._awaited:
            self._given[0] = mx.depends(self._given[0], [*self._awaited.values()])
        y = next(made := iter(kernel(self._given, self._scalars)))
        # MLX orders the kernels of one CUDA graph by their outputs, and knows nothing of a write in
        # place. So the graph is closed before anything else can read a cache.
        mx.async_eval(y)
        for end in self._endings:
            end(y, made)
        for cache, claim in self._claimed:
            dense.advance(cache, claim, self._count, y)
        return y
