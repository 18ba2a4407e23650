"""Takes a model's cache back to an earlier token, whatever kinds its layers have.

| Layer | How |
|---|---|
| Dense | It is trimmed |
| Packed | It is trimmed, unless tokens were packed meanwhile, which loses their precision |
| Sliding, a program's recurrent | A copy takes its place, and is given the tokens that stay |
| Any other | A copy takes its place, and the model must read those tokens again |

A copy shares the arrays, so it is cheap.
"""

import copy
from collections.abc import Iterator
from typing import Any

from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache

from .. import compat
from . import recurrent
from .packed import RotatedKVCache

Cache = list[Any]  # of a model, by layer


def leaves(cache: Any) -> Iterator[Any]:
    for layer in cache:
        yield from leaves(layer.caches) if isinstance(layer, CacheList) else [layer]


def trimmable(cache: Cache) -> bool:
    """mlx-lm's chunked cache says that it is, even after it has dropped its first tokens."""
    return all(x.is_trimmable() and not getattr(x, "start_position", 0) for x in leaves(cache))


def _trims_exactly(leaf: Any, count: int) -> bool:
    return type(leaf) is KVCache or (type(leaf) is RotatedKVCache and count <= leaf.undoable())


def _knows_tokens(layer: Any, added: int) -> bool:
    """Whether it holds all that it was given of the last `added` tokens."""
    if type(layer) is RotatingKVCache:  # several at once are always appended in order
        return added <= layer.keys.shape[2] == getattr(layer, compat.CACHE_SLOT)
    return type(layer) is ArraysCache and recurrent.last_step(layer) == added


def _redo(layer: Any, earlier: Any, added: int, kept: int) -> None:
    if type(layer) is ArraysCache:
        return recurrent.redo(layer, earlier, kept)
    earlier.update_and_fetch(*(x[:, :, -added : kept - added] for x in (layer.keys, layer.values)))
    return None


class Snapshot:
    """Of a cache that is about to take up to `ahead` more tokens. It serves for one rewind."""

    def __init__(self, cache: Cache, ahead: int) -> None:
        self._cache = cache
        self._copies = {
            index: copy.deepcopy(layer)
            for index, layer in enumerate(cache)
            if not all(_trims_exactly(leaf, ahead) for leaf in leaves([layer]))
        }

    def rewind(self, added: int, count: int) -> int:
        """Take `count` of the `added` tokens off, or all if need be. Says how many."""
        if count and not all(_knows_tokens(self._cache[at], added) for at in self._copies):
            count = added
        for index, layer in enumerate(self._cache if count else ()):
            if index in self._copies:
                self._cache[index] = self._copies[index]
                if count < added:
                    _redo(layer, self._copies[index], added, added - count)
            else:
                layer.trim(count)
        return count
