"""Packed caches of unequal length in one batch, behind the interface of mlx-lm's `BatchKVCache`.

What a token is packed with depends on its place in its own text, so each row keeps a cache of its
own. The rows share the model's matmuls, and store no padding.
"""

import copy
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask

from .. import compat
from ..kernels import Mask

# One layer's cache makes the mask for all layers. These masks hide only padding and the future.
_causal_masks: weakref.WeakValueDictionary[int, mx.array] = weakref.WeakValueDictionary()


def _padded(x: mx.array, axis: int, before: int, after: int) -> mx.array:
    widths = [(before, after) if each == axis else (0, 0) for each in range(x.ndim)]
    return mx.pad(x, widths) if before or after else x


class CacheRows(compat.BaseCache):
    """To the model, the rows look padded on the left to the length of the longest."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows = list(map(copy.copy, rows))  # a packed cache never changes an array in place
        self._unread: list[int] | None = None  # of each row's prompt, while prompts are padded

    @property
    def offset(self) -> mx.array:
        return mx.array([row.offset for row in self._rows])

    def size(self) -> int:
        return max(row.offset for row in self._rows)

    def _shares(self, *new: mx.array) -> Iterator[tuple[Any, int, list[mx.array]]]:
        """Each row's cache, the padding on its left, and its part of `new` without padding."""
        width, count = self.size(), new[0].shape[2]
        for index, row in enumerate(self._rows):
            real = count if self._unread is None else min(count, self._unread[index])
            if self._unread is not None:
                self._unread[index] -= real
            yield row, width - row.offset, [x[index : index + 1, :, :real] for x in new]

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, ...]:
        width, rows = self.size() + keys.shape[2], []
        for row, left, new in self._shares(keys, values):
            held = row.update_and_fetch(*new) if new[0].size else new
            rows.append([_padded(x, 2, left, width - left - x.shape[2]) for x in held])
        return tuple(mx.concatenate(list(side)) for side in zip(*rows, strict=True))

    def update_and_attend(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask, softcap: float
    ) -> mx.array:
        (batch, heads, count, _), results = q.shape, []
        causal = mask is not None and _causal_masks.get(id(mask)) is mask
        if isinstance(mask, mx.array) and not causal:
            mask = mx.broadcast_to(mask, mx.broadcast_shapes(mask.shape, (batch, 1, 1, 1)))
        for index, (row, left, new) in enumerate(self._shares(q, k, v)):
            if not (real := new[0].shape[2]):
                results.append(mx.zeros((1, count, heads * v.shape[3]), q.dtype))
                continue
            own = row.make_mask(real) if causal else mask
            if isinstance(own, mx.array):
                own = own[index : index + 1, :, :real, left : left + row.offset + real]
            y = row.update_and_attend(*new, scale, own, softcap)
            results.append(_padded(y, 1, 0, count - real))
        return mx.concatenate(results)

    def make_mask(
        self, count: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array:
        width = self.size()
        mask = create_causal_mask(count, width, window_size, left_padding=width - self.offset)
        if window_size is None:
            _causal_masks[id(mask)] = mask
        return mask

    def prepare(self, *, lengths: list[int], right_padding: list[int]) -> None:
        self._unread = list(lengths)

    def finalize(self) -> None:
        self._unread = None

    def filter(self, kept: list[int]) -> None:
        self._rows = [self._rows[index] for index in kept]

    def extend(self, other: "CacheRows") -> None:
        self._rows += other._rows

    def extract(self, index: int) -> Any:
        return copy.copy(self._rows[index])

    def empty(self) -> bool:
        return all(row.empty() for row in self._rows)

    @property
    def nbytes(self) -> int:
        return sum(row.nbytes for row in self._rows)

    @property
    def state(self) -> list[Any]:
        return [row.state for row in self._rows]
