"""A cache of keys and values that is rotated and packed, behind mlx-lm's interface.

The first tokens, which draw attention from everywhere, and the latest ones stay precise. The rest
are packed in steps. Each loses the offset of its segment, has its channels balanced, and is
rotated. All of that is learnt from the first step's tokens of a segment, so the result does not
depend on how the text was fed, and no calibration is needed.

The precise first tokens are the attention sinks of "StreamingLLM" (Xiao et al., 2023), the precise
latest ones follow "KIVI" (Liu et al., 2024), and the rotation "QuaRot" (Ashkboos et al., 2024).
"""

import weakref
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache as mlx_lm_cache

from .. import compat, kernels
from ..kernels import (
    FIRST,
    MOST_PRECISE,
    RANGE_DTYPE,
    RECENT,
    SEGMENT,
    STEP,
    CachedTokens,
    Mask,
    Scheme,
    affine_matrix,
)
from ..model_file.transform import rotate
from ..quant.codecs.affine import round_at_once
from ..rotate.balance import seeded_signs
from .packed_batch import CacheRows

UNPACKED = 16  # as the bits of either side: all of the layer's tokens stay precise
_GROWTH = 2 * SEGMENT
_FLOOR = 0.05  # of the median: a channel that is quieter at first may not stay so


def group_size_for(head_size: int) -> int | None:
    return next((size for size in (64, 32) if head_size % size == 0), None)


def packing_points(start: int, count: int) -> list[int]:
    """Where to cut `count` tokens from `start`, so that each run reads what decoding would."""
    return list(range((FIRST + RECENT - start) % STEP or STEP, count, STEP))


def _against_median(energy: mx.array, floor: float) -> mx.array:
    usual = mx.median(energy, axis=3, keepdims=True) + 1e-6 * energy.max(axis=3, keepdims=True)
    return mx.maximum(energy / (usual + 1e-30), floor)


def balancing(centred: mx.array, queries: mx.array | None) -> mx.array:
    """Signs and scales. Channels that vary much shrink, and those that `queries` magnify grow.

    A score's error goes with Σ (key * scale)² times Σ (query / scale)², which the fourth root of
    the two energies' ratio makes least. Without the queries', only outliers are moved.
    """
    energy = mx.square(centred).mean(axis=2, keepdims=True)
    if queries is None:
        ratio = 1 / _against_median(energy, 1)
    else:
        ratio = _against_median(queries, _FLOOR) / _against_median(energy, _FLOOR)
    scales = (ratio**0.25).astype(mx.bfloat16)  # which hides the order in which energy was summed
    return scales * seeded_signs(centred.shape[3], 0, "cache")


def _written(buffer: mx.array, rows: mx.array, at: int, growth: int) -> mx.array:
    """`rows` at `at` along the tokens. Another holder of `buffer` still sees what it held."""
    end = at + rows.shape[2]
    if end > buffer.shape[2]:
        spare = mx.zeros((*rows.shape[:2], -end % growth, rows.shape[3]), rows.dtype)
        return mx.concatenate([buffer[:, :, :at], rows, spare], axis=2)
    return mx.slice_update(buffer, rows, mx.array([at]), [2])


def _started(x: mx.array, bits: int) -> CachedTokens:
    size, group_size = x.shape[3], group_size_for(x.shape[3])
    assert group_size is not None
    codes = mx.zeros((*x.shape[:2], 0, size * bits // 32), mx.uint32)
    ranges = mx.zeros((*x.shape[:2], 0, size // group_size), RANGE_DTYPE)
    packed = affine_matrix(Scheme(bits, group_size), codes, ranges, ranges)
    return CachedTokens(x, packed, x[:, :, :0], mx.ones((*x.shape[:2], 1, size)), 0)


def _with_due_packed(tokens: CachedTokens, queries: mx.array | None) -> CachedTokens:
    """With every whole step packed that is no longer recent."""
    count = (tokens.precise.shape[2] - FIRST - RECENT) // STEP * STEP
    first, x, recent = mx.split(tokens.precise, [FIRST, FIRST + count], axis=2)
    start, offsets, x = tokens.length, tokens.offsets, x.astype(mx.float32)
    if openings := range(-start % SEGMENT, count, STEP)[:: SEGMENT // STEP]:
        means = mx.stack([x[:, :, at : at + STEP].mean(axis=2) for at in openings], axis=2)
        at = -(-start // SEGMENT)
        offsets = _written(offsets, means.astype(offsets.dtype), at, _GROWTH // SEGMENT)
    else:
        offsets = offsets * 1  # new, like the other buffers, since a kernel may write to it
    x = x - offsets[:, :, mx.arange(start, start + count) // SEGMENT]
    multiplier = tokens.multiplier if start else balancing(x[:, :, :STEP], queries)
    old, scheme = tokens.packed, tokens.scheme
    new = round_at_once(rotate(x, multiplier, scheme.group_size), scheme)
    buffers = {k: _written(old.tensors[k], rows, start, _GROWTH) for k, rows in new.tensors.items()}
    precise, packed = mx.concatenate([first, recent], 2), old.with_tensors(buffers)
    return CachedTokens(precise, packed, offsets, multiplier, start + count)


def _moved(tokens: CachedTokens, more: int) -> CachedTokens:
    """In new buffers, with room for `more`."""

    def new(x: mx.array, rows: int) -> mx.array:
        return mx.pad(x, [(0, 0), (0, 0), (0, rows), (0, 0)]) if rows else x * 1

    buffers = {name: new(x, more) for name, x in tokens.packed.tensors.items()}
    offsets = new(tokens.offsets, more // SEGMENT)
    return replace(tokens, packed=tokens.packed.with_tensors(buffers), offsets=offsets)


def _in_order(tokens: CachedTokens, start: int = 0) -> mx.array:
    """The first tokens, the packed ones from `start` on, and the latest."""
    if start == tokens.length:
        return tokens.precise
    middle = kernels.unpack_tokens(tokens, start, tokens.length)
    return mx.concatenate([tokens.precise[:, :, :FIRST], middle, tokens.precise[:, :, FIRST:]], 2)


def _cut(tokens: CachedTokens, count: int) -> CachedTokens:
    """The first `count` tokens. Those of a step that is no longer whole become precise again."""
    length = min(tokens.length, max(count - FIRST, 0) // STEP * STEP)
    end = tokens.length if count > FIRST + tokens.length else min(length + STEP, tokens.length)
    precise = _in_order(replace(tokens, length=end), length)[:, :, : count - length]
    return replace(tokens, precise=precise, length=length)


def _arrays(tokens: CachedTokens) -> list[Any]:
    return [tokens.precise, tokens.offsets, tokens.multiplier, *tokens.packed.tensors.values()]


# The caches that have made their own packed buffers, and not gone back since. A copy is not one.
_owners: weakref.WeakSet[Any] = weakref.WeakSet()
# The same, of the room for precise tokens. Each has the note of the back end that last appended.
_appenders: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class RotatedKVCache(compat.BaseCache):
    """One layer's cache. It must have no attribute `bits`: mlx-lm would take it for its own."""

    def __init__(self, key_bits: int, value_bits: int) -> None:
        self._bits = key_bits, value_bits
        self.sides = []
        self._query_energy = mx.array(0.0)  # (batch, key heads, STEP, size), of the first step
        self.offset = 0

    @property
    def sides(self) -> list[CachedTokens]:
        """The keys and the values."""
        if not self._room:
            return self.stored
        count = self.offset - self.stored[0].length
        pairs = zip(self.stored, self._room, strict=True)
        return [replace(side, precise=x[:, :, :count]) for side, x in pairs]

    @sides.setter
    def sides(self, sides: list[CachedTokens]) -> None:
        self.stored = sides  # while there is room, their precise tokens are not the latest
        self._room: list[mx.array] = []

    def appended(self, stored: list[CachedTokens], room: list[mx.array], note: Any) -> None:
        """A kernel has put one more token into `room`."""
        self.stored, self._room, self.offset = stored, room, self.offset + 1
        _appenders[self] = note

    def last_note(self) -> Any:
        """From `appended`, if nothing else has changed the cache since. It then owns its room."""
        return _appenders.get(self) if self._room else None

    def _extend(self, *new: mx.array) -> list[CachedTokens]:
        """The keys and values as the `new` tokens read them: those are all still precise."""
        if self.stored:
            sides = [
                replace(side, precise=mx.concatenate([side.precise, x], axis=2))
                for side, x in zip(self.sides, new, strict=True)
            ]
        else:
            sides = list(map(_started, new, self._bits))
        self._advance(sides, new[0].shape[2])
        return sides

    def _advance(self, sides: list[CachedTokens], count: int) -> None:
        """Take the keys and values with `count` more tokens, and pack those that are due."""
        self.sides, self.offset = sides, self.offset + count
        if sides[0].precise.shape[2] >= MOST_PRECISE and UNPACKED not in self._bits:
            energy = self._query_energy
            queries = energy.sum(axis=2, keepdims=True) if energy.ndim else None
            self.sides = list(map(_with_due_packed, sides, (queries, None)))
            _owners.add(self)

    def reserve_step(self) -> None:
        """Make room for a kernel to append a step of packed tokens, where no other cache reads."""
        full = self.stored[0].length == self.stored[0].packed.weight.shape[2]
        if full or self not in _owners:
            self.sides = [_moved(side, _GROWTH * full) for side in self.sides]
            _owners.add(self)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        """For any architecture's own attention: this layer's tokens, unpacked for the moment."""
        return tuple(map(_in_order, self._extend(keys, values)))

    def update_and_attend(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask, softcap: float
    ) -> mx.array:
        if self.offset < FIRST + STEP and self.offset + q.shape[2] > FIRST:
            early = q[:, :, max(FIRST - self.offset, 0) : FIRST + STEP - self.offset]
            energy = mx.square(mx.unflatten(early.astype(mx.float32), 1, (k.shape[1], -1))).sum(2)
            before = max(self.offset - FIRST, 0)
            widths = [(0, 0), (0, 0), (before, STEP - before - early.shape[2]), (0, 0)]
            self._query_energy = self._query_energy + mx.pad(energy, widths)
        keys, values = self._extend(k, v)
        causal = isinstance(mask, str) or (mask is None and q.shape[2] == 1)
        if keys.length and causal and not softcap and q.shape[2] <= STEP:
            return kernels.packed_attention(q, keys, values, scale)
        return kernels.attention(q, _in_order(keys), _in_order(values), scale, mask, softcap)

    def make_mask(
        self, count: int, return_array: bool = False, window_size: int | None = None
    ) -> Mask:
        return mlx_lm_cache.create_attention_mask(count, self.offset, return_array, window_size)

    @classmethod
    def merge(cls, caches: list["RotatedKVCache"]) -> CacheRows:
        return CacheRows(caches)

    def undoable(self) -> int:
        """How many tokens can be added and trimmed again without leaving a trace."""
        return (FIRST + RECENT - self.offset - 1) % STEP  # one more, and a step is packed

    def size(self) -> int:
        return self.offset

    def empty(self) -> bool:
        return not self.stored

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for side in self.sides for x in _arrays(side))

    def is_trimmable(self) -> bool:
        return True

    def trim(self, count: int) -> int:
        _owners.discard(self)
        sides, count = self.sides, min(count, self.offset)
        self.offset -= count
        if self.offset < FIRST + STEP:
            kept = mx.where(mx.arange(STEP)[:, None] < self.offset - FIRST, self._query_energy, 0)
            self._query_energy = kept if kept.any() else mx.array(0.0)
        self.sides = [_cut(side, self.offset) for side in sides if self.offset]
        return count

    @property
    def state(self) -> tuple[Any, ...]:
        return *self._bits, self.offset, self._query_energy, *map(_arrays, self.sides)

    @state.setter
    def state(self, state: tuple[Any, ...]) -> None:
        _owners.discard(self)
        key_bits, value_bits, self.offset, self._query_energy, *sides = state
        self._bits, self.sides = (key_bits, value_bits), []
        for bits, side in zip(self._bits, sides, strict=False):
            precise, offsets, multiplier, codes, *ranges = side
            scheme = Scheme(bits, precise.shape[3] // ranges[0].shape[3])
            packed, length = affine_matrix(scheme, codes, *ranges), self.offset - precise.shape[2]
            self.sides.append(CachedTokens(precise, packed, offsets, multiplier, length))


compat.register_cache(RotatedKVCache)
