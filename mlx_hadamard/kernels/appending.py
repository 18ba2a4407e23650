"""When a kernel may write a token straight into the buffers of one of mlx-lm's caches.

Going through MLX costs more than a layer's arithmetic. But other arrays may share the buffers: a
deep copy, or a saved state. All that they can read lies below the furthest position that was ever
written. So a step writes in place only at that position, and only for the cache object that last
wrote there. Any other step goes through MLX, which copies if it must.
"""

import weakref
from typing import Any, NamedTuple


class Claim(NamedTuple):
    keys: weakref.ref[Any]
    values: weakref.ref[Any]
    position: int


_claims: weakref.WeakKeyDictionary[Any, Claim] = weakref.WeakKeyDictionary()


def claim(cache: Any, position: int) -> None:
    """Note that no array has yet seen `position` of the cache's buffers, which are contiguous."""
    _claims[cache] = Claim(weakref.ref(cache.keys), weakref.ref(cache.values), position)


def claimed(cache: Any, position: int) -> bool:
    if (found := _claims.get(cache)) is None or found.position != position:
        return False
    return found.keys() is cache.keys and found.values() is cache.values


def update_and_fetch(cache: Any, keys: Any, values: Any) -> Any:
    """The cache's own method. A trim could lead back to the claimed position, so the claim ends."""
    _claims.pop(cache, None)
    return cache.update_and_fetch(keys, values)
