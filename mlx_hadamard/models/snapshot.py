"""What the kernels made of some weights is valid only while those are unchanged.

An edit in place, such as `x[0] = 0` or `x *= 2`, keeps the Python object and points it at a new
array inside MLX. MLX has no function that tells, but that pointer is one word of the object.
"""

import copy
import ctypes
import functools
import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

_WORD = ctypes.sizeof(ctypes.c_size_t)
_value = operator.attrgetter("value")


def _word(x: mx.array, offset: int) -> ctypes.c_size_t:
    """A live view, for as long as `x` lives."""
    return ctypes.c_size_t.from_address(id(x) + offset)


@functools.cache
def _pointer_offset() -> int | None:
    """Of the word in an array's object that copies share, and that an edit changes."""
    edited = mx.zeros(2)
    kept, same = copy.copy(edited), copy.copy(edited)
    edited[0] = 1
    for at in range(object.__basicsize__, mx.array.__basicsize__ - _WORD + 1, _WORD):
        if _word(kept, at).value == _word(same, at).value != _word(edited, at).value:
            return at
    warnings.warn(
        "The fast path is off: it does not know this mlx. Upgrade mlx-hadamard.", stacklevel=1
    )
    return None


class Edits:
    """Tells whether any array among `values` has been edited in place, without reading one."""

    def __init__(self, values: Iterable[object], held: list[mx.array] | None = None) -> None:
        self._arrays = [x for x in values if isinstance(x, mx.array)]
        # These share the arrays' memory, and keep their addresses from being used again.
        self._held = list(map(copy.copy, self._arrays)) if held is None else held
        offset = _pointer_offset()
        self._words = [_word(x, offset) for x in self._arrays] if offset else []
        self._pointers = [_word(x, offset).value for x in self._held] if offset else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Edits, (self._arrays, self._held)  # a deep copy must view its own objects

    def happened(self) -> bool:
        return [*map(_value, self._words)] != self._pointers

    def lay_out(self) -> None:
        """Make the edited arrays contiguous. `x[:] = 0` leaves a broadcast, which CUDA refuses."""
        for x, word, pointer in zip(self._arrays, self._words, self._pointers or (), strict=False):
            if word.value != pointer:
                x[...] = mx.contiguous(x)


class Snapshot:
    """Tells whether any module or array below `root` has been replaced, as LoRA and training do,
    or edited."""

    def __init__(self, root: nn.Module) -> None:
        # Holding the root itself would make a cycle, and keep its weights until a collection.
        self._below = [module for module in root.modules() if module is not root]
        self._values = list(self._current(root))
        self._edits = Edits(self._values)

    def _current(self, root: nn.Module) -> Iterator[object]:
        below = itertools.chain.from_iterable(map(dict.values, self._below))
        return itertools.chain(root.values(), below, (...,))  # the last shows a change of length

    def matches(self, root: nn.Module, edits: bool = True) -> bool:
        """A decoding step has no time to look for `edits`."""
        same = all(map(operator.is_, self._current(root), self._values))
        return same and not (edits and self._edits.happened())
