"""Merged weights are valid only while the modules that they came from are unchanged."""

import itertools
import operator
from collections.abc import Iterator

import mlx.nn as nn


class Snapshot:
    """Tells whether any module or array below `root` has been replaced, as LoRA and training do."""

    def __init__(self, root: nn.Module) -> None:
        # Holding the root itself would make a cycle, and keep its weights until a collection.
        self._below = [module for module in root.modules() if module is not root]
        self._values = list(self._current(root))

    def _current(self, root: nn.Module) -> Iterator[object]:
        below = itertools.chain.from_iterable(map(dict.values, self._below))
        return itertools.chain(root.values(), below, (...,))  # the last shows a change of length

    def matches(self, root: nn.Module) -> bool:
        return all(map(operator.is_, self._current(root), self._values))
