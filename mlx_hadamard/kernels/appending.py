"""When a kernel may write a token straight into the buffers of one of mlx-lm's caches.

Going through MLX costs more than a layer's arithmetic. But other arrays may share the buffers: a
deep copy, or a saved state. All that they can read lies below the furthest position that was ever
written. So a step writes in place only at that position, and only for the cache object that last
wrote there. Any other step goes through MLX, which copies if it must.
"""

import weakref
from typing import Any

# For each cache, its keys and values, and the position.
_Claim = tuple[weakref.ref[Any], weakref.ref[Any], int]
_claims: weakref.WeakKeyDictionary[Any, _Claim] = weakref.WeakKeyDictionary()


def claim(cache: Any, position: int) -> None:
    """Note that no array has yet seen `position` of the cache's buffers, which are contiguous."""
    _claims[cache] = weakref.ref(cache.keys), weakref.ref(cache.values), position


def claimed(cache: Any, position: int) -> bool:
    if (found := _claims.get(cache)) is None:
        return False
    keys, values, free = found
    return free == position and keys() is cache.keys and values() is cache.values


def end_claim(cache: Any) -> None:
    """Before other code appends to the cache. A trim could lead back to the claimed position."""
    if cache is not None:
        _claims.pop(cache, None)


def update_and_fetch(cache: Any, keys: Any, values: Any) -> Any:
    end_claim(cache)
    return cache.update_and_fetch(keys, values)
