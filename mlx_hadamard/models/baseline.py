"""What was compiled from some modules is valid only while those are unchanged."""

import copy
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import compat

_value = operator.attrgetter("value")
_call = operator.attrgetter("__call__")


class Edits:
    """Tells whether any array among `values` has been edited in place, without reading one."""

    def __init__(self, values: Iterable[object], held: list[mx.array] | None = None) -> None:
        self._arrays = [x for x in values if isinstance(x, mx.array)]
        # These share the arrays' memory, and keep their identities from being used again.
        self._held = list(map(copy.copy, self._arrays)) if held is None else held
        known = compat.knows_array_identity()
        self._views = list(map(compat.identity_view, self._arrays)) if known else []
        self._identities = list(map(compat.array_identity, self._held)) if known else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Edits, (self._arrays, self._held)  # a deep copy must view its own objects

    def happened(self) -> bool:
        return [*map(_value, self._views)] != self._identities

    def lay_out(self) -> None:
        """Make the edited arrays contiguous. `x[:] = 0` leaves a broadcast, which CUDA refuses."""
        for x, view, old in zip(self._arrays, self._views, self._identities or (), strict=False):
            if view.value != old:
                x[...] = mx.contiguous(x)


class Baseline:
    """Of the children and arrays of `modules`, and of the code that calling each one runs.

    LoRA, training and a user's patches all change one of those.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._lists = [x for module in modules for x in module.values() if isinstance(x, list)]
        self._values = list(self._current())
        self._kinds = [*map(type, modules)]
        self._classes = list({base for kind in set(self._kinds) for base in kind.__mro__})
        self._calls = [*map(_call, self._classes)]
        self.edits = Edits(self._values)

    @functools.cached_property
    def _views(self) -> list[Iterable[object]]:
        return [*map(dict.values, self._modules), *self._lists, (...,)]  # the last shows growth

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name != "_views"}

    def _current(self) -> Iterator[object]:
        return itertools.chain.from_iterable(self._views)

    def same_arrays(self, edits: bool = True) -> bool:
        """A decoding step has no time to look for `edits`."""
        same = all(map(operator.is_, self._current(), self._values))
        return same and not (edits and self.edits.happened())

    def same_code(self) -> bool:
        kinds, calls = [*map(type, self._modules)], [*map(_call, self._classes)]
        return kinds == self._kinds and calls == self._calls
