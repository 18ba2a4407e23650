"""A rotated matrix that is computed a few rows at a time, when they are read.

Rotating an input, scaling it and removing a mean row all treat each row alone. So a large embedding
or a stack of experts can stay as it is stored, and never has to exist whole in float32.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False)
class Rows:
    """Indexed with a slice or an array of row numbers, it gives those rows in float32.

    Rows are counted across all the leading axes, so the experts of a stack follow one another.
    """

    stored: mx.array  # (..., width)
    steps: tuple[Callable[[mx.array], mx.array], ...] = ()  # each maps (rows, width) to the same

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def size(self) -> int:
        return self.stored.size

    def __len__(self) -> int:
        return self.size // self.shape[-1]

    def _stored_rows(self, index: slice | mx.array) -> mx.array:
        if self.stored.ndim == 2:
            return self.stored[index]
        # A stack may be a strided view, which joining all its matrices would copy.
        stack, height = self.stored.flatten(0, -3), self.shape[-2]
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            if step == 1:
                first, skipped = divmod(start, height)
                touched = stack[first : -(-stop // height)].flatten(0, 1)
                return touched[skipped : skipped + max(stop - start, 0)]
            index = mx.arange(start, stop, step)
        return stack[index // height, index % height]

    def __getitem__(self, index: slice | mx.array) -> mx.array:
        mx.eval(self.stored)  # or the GPU would wait for the disk, which Metal does not allow long
        rows = self._stored_rows(index).astype(mx.float32)
        for step in self.steps:
            rows = step(rows)
        return rows

    def then(self, step: Callable[[mx.array], mx.array]) -> "Rows":
        return replace(self, steps=(*self.steps, step))

    def matrix(self, index: int, count: int) -> "Rows":
        """One of the `count` matrices that are stacked here, with two axes."""
        mx.eval(self.stored)
        stack = self.stored.reshape(count, -1, self.shape[-1])
        return replace(self, stored=stack[index : index + 1].squeeze(0))  # [index] would copy

    def slices(self) -> list[slice]:
        """They cover the rows, and each is small enough to be held in float32."""
        step = max(_VALUES_AT_ONCE // self.shape[-1], 1)
        return [slice(at, min(at + step, len(self))) for at in range(0, len(self), step)]

    def whole(self, dtype: mx.Dtype) -> mx.array:
        result = mx.zeros((len(self), self.shape[-1]), dtype)
        for part in self.slices():
            result[part] = self[part].astype(dtype)
            mx.eval(result)
        return result.reshape(self.shape)


Tensor = mx.array | Rows


def rows_of(tensor: Tensor) -> Rows:
    return tensor if isinstance(tensor, Rows) else Rows(tensor)


def as_array(tensor: Tensor, dtype: mx.Dtype = mx.float32) -> mx.array:
    """An array as it is, and `Rows` computed whole in `dtype`."""
    return tensor.whole(dtype) if isinstance(tensor, Rows) else tensor


def row_energies(rows: Rows) -> np.ndarray:
    """The mean square of each row."""
    parts = [np.array(mx.square(rows[part]).mean(axis=1)) for part in rows.slices()]
    return np.concatenate(parts, dtype=np.float64)
