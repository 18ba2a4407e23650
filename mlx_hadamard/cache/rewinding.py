"""Takes a model's cache back to an earlier token, whatever kinds its layers have.

| Layer | How |
|---|---|
| Dense | It is trimmed |
| Packed | It is trimmed, unless tokens were packed meanwhile, which loses their precision |
| Sliding, recurrent, any other | A copy takes its place. That shares the arrays, so it is cheap |
"""

import copy
from collections.abc import Iterator
from typing import Any

from mlx_lm.models.cache import CacheList, KVCache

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
        """Take `count` of the `added` tokens off, or all if a copy is needed. Says how many."""
        count = added if self._copies and count else count
        for index, layer in enumerate(self._cache if count else ()):
            if index in self._copies:
                self._cache[index] = self._copies[index]
            else:
                layer.trim(count)
        return count
