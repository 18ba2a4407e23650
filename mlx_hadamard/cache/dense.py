"""mlx-lm's dense and sliding caches, and when a kernel may write a token straight into them.

Going through MLX costs more than a layer's arithmetic. But other arrays may share the buffers: a
deep copy, or a saved state. All that they can read lies below the furthest position that was ever
written. So a step writes in place only at that position, and only for the cache object that last
wrote there. Any other step goes through MLX, which copies if it must.
"""

import ctypes
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_attention_mask
from mlx_lm.models.cache import BatchKVCache, BatchRotatingKVCache, KVCache, RotatingKVCache

from .. import compat
from ..kernels import Mask

# For each kind of cache, the attribute that says where it writes next.
_POSITIONS = {KVCache: "offset"} | dict.fromkeys(
    (BatchKVCache, RotatingKVCache, BatchRotatingKVCache), compat.CACHE_SLOT
)


@dataclass(slots=True)
class Claim:
    """Of the buffers that a kernel last wrote to."""

    free: int  # the position after its last
    capacity: int
    buffers: tuple[mx.array, mx.array]
    writer: mx.array | None  # its result, if it may still be running
    given: tuple[mx.array, mx.array]  # the keys and values that the cache got
    identity: int | None  # that those keys had
    view: ctypes.c_size_t | None  # of the one that they have
    held: mx.array  # a copy of those, which keeps their identity from being used again
    notes: Mapping[Hashable, Any]  # a back end's own, about the buffers


_claims: weakref.WeakKeyDictionary[Any, Claim] = weakref.WeakKeyDictionary()


def longest(cache: Any) -> int:
    """The tokens of the longest sequence. Of a batch's sliding window, only those that it holds."""
    if cache is None:
        return 0
    return cache.offset if isinstance(cache.offset, int) else cache.size()


def mask(cache: Any, x: mx.array, window: int | None) -> Mask:
    """For the tokens `x`. Until a window hides any, there is no array to make."""
    hides = window is not None and longest(cache) + x.shape[1] > window
    return create_attention_mask(x, cache, window_size=window if hides else None)


def has_slots(cache: Any) -> bool:
    """Whether `reserve` takes this cache."""
    return type(cache) in _POSITIONS and cache.keys is not None


def is_full_window(cache: Any) -> bool:
    """Its next token replaces one that a copy may still read, so a kernel must make new buffers."""
    return type(cache) is RotatingKVCache and cache.max_size == cache.keys.shape[2] <= cache.offset


def _claim(cache: Any, position: int) -> Claim | None:
    """An append by other code changes the keys' identity, even if it is trimmed off again."""
    found = _claims.get(cache)
    if found is None or found.view is None or found.free != position:
        return None
    keys, values = found.given
    same = keys is cache.keys and values is cache.values and found.view.value == found.identity
    return found if same else None


def release(cache: Any) -> None:
    """Before MLX appends to the cache. It would copy buffers that a claim still holds."""
    _claims.pop(cache, None)


def update_and_fetch(cache: Any, keys: mx.array, values: mx.array) -> Any:
    release(cache)
    return cache.update_and_fetch(keys, values)


def reserve(
    cache: Any, count: int, renewed: bool = False, awaited: dict[int, mx.array] | None = None
) -> tuple[int, int]:
    """Advance past `count` slots that a kernel must fill. Gives the first, and the new length.

    `renewed` is for a full window, which takes one at a time. A batch's offsets are left to the
    kernel. If that waits for all that is put into `awaited`, the buffers need not wait each.
    """
    name, (batch, heads, capacity, size) = _POSITIONS[type(cache)], cache.keys.shape
    slot = getattr(cache, name)
    fits = slot + count <= capacity and type(cache) is not BatchRotatingKVCache
    if renewed:
        slot, length = cache.keep if slot == capacity else slot, capacity
    elif fits and (claim := _claim(cache, slot)):
        length = slot + count
        if awaited is not None and (writer := claim.writer) is not None:
            (cache.keys, cache.values), awaited[id(writer)] = claim.buffers, writer
    else:
        blank = mx.zeros((batch, heads, count, size), cache.keys.dtype)
        length = update_and_fetch(cache, blank, -blank)[0].shape[2]
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
        return getattr(cache, name) - count, length
    if isinstance(cache.offset, int):
        cache.offset += count
    setattr(cache, name, slot + count)
    return slot, length


def commit(
    cache: Any,
    free: int,
    writer: mx.array | None = None,
    notes: Mapping[Hashable, Any] | None = None,
) -> None:
    """A kernel fills the cache's buffers below `free`. No array has yet seen that position.

    Whatever reads them then waits for the kernel's result, the `writer`.
    """
    keys, _ = both = cache.keys, cache.values
    claim = _claims[cache] = Claim(
        free, keys.shape[2], both, None, both, None, None, keys, notes or {}
    )
    advance(cache, claim, 0, writer)


def advance(cache: Any, claim: Claim, count: int, writer: mx.array | None) -> None:
    """`reserve` and `commit` at once, for a claim that has been `noted`."""
    if count:
        claim.free = cache.offset = claim.free + count
    if writer is not None:
        keys, values = claim.buffers
        cache.keys, cache.values = mx.depends(keys, writer), mx.depends(values, writer)
    keys = cache.keys
    claim.writer, claim.given, claim.held = writer, (keys, cache.values), keys.__copy__()
    if compat.knows_array_identity():
        claim.view = view = compat.identity_view(keys)
        claim.identity = view.value


def noted(cache: Any, count: int, key: Hashable) -> Claim | None:
    """Of a `KVCache` that is as a commit with a note under `key` left it, and that has room."""
    claim = _claim(cache, cache.offset) if type(cache) is KVCache else None
    return claim if claim and key in claim.notes and claim.free + count <= claim.capacity else None


def continued(cache: Any, count: int, key: Hashable) -> Any:
    """For a kernel that ends with its call. Advances if it is `noted`, and gives the note."""
    if (claim := noted(cache, count, key)) is None:
        return None
    claim.free = cache.offset = claim.free + count
    return claim.notes[key]
