"""The order in which a matrix is rounded, and the errors that each part of it is handed.

The rows of each slab are cut into *blocks*, and the last block leads. A block can round a group of
columns once it has rounded the groups before, and the blocks ahead of it have rounded that one. So
each block runs one group behind the next, and a step rounds a whole diagonal in one call. Feedback
between rows then adds only a few steps. Without it, all rows are one block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from .codecs.protocol import Columns, Rounded, Tensors
from .factors import Factors


class Diagonal(NamedTuple):
    """The blocks of a step, and the groups that they are at: the first with the first."""

    blocks: slice
    groups: slice


@dataclass(frozen=True)
class Grid:
    """How matrices of one shape are cut."""

    matrices: int
    slabs: int
    blocks: int  # of a slab
    groups: int
    size: int  # of a group

    def cut(self, weight: mx.array) -> mx.array:
        """To (matrices, blocks, groups, the block's rows of all slabs, size)."""
        by_block = weight.reshape(
            self.matrices, self.slabs, self.blocks, -1, self.groups, self.size
        )
        return mx.contiguous(by_block.transpose(0, 2, 4, 1, 3, 5)).flatten(3, 4)

    @cached_property
    def diagonals(self) -> list[Diagonal]:
        """One for each step."""
        steps = []
        for lead in range(self.groups + self.blocks - 1):
            groups = slice(max(lead + 1 - self.blocks, 0), min(lead + 1, self.groups))
            behind = self.blocks - 1 - lead
            steps.append(Diagonal(slice(groups.start + behind, groups.stop + behind), groups))
        return steps

    @cached_property
    def _numbers(self) -> mx.array:
        return mx.arange(max(self.blocks, self.groups))

    def cells(self, diagonal: Diagonal) -> tuple[Any, ...]:
        """Its index in an array of (matrices, blocks, groups, ...)."""
        if self.blocks == 1:  # slices cost less
            return slice(None), *diagonal
        return slice(None), self._numbers[diagonal.blocks], self._numbers[diagonal.groups]

    def joined(self, steps: list[mx.array]) -> mx.array:
        """What a codec gave at each step, with all rows below and all groups beside one another."""
        numbers = np.arange(self.blocks * self.groups).reshape(self.blocks, self.groups)
        places = [numbers[diagonal].diagonal() for diagonal in self.diagonals]
        cells = [
            x.reshape(self.matrices, len(own), self.slabs, -1, x.shape[-1])
            for x, own in zip(steps, places, strict=True)
        ]
        whole = mx.concatenate(cells, axis=1)[:, mx.array(np.argsort(np.concatenate(places)))]
        whole = mx.unflatten(whole, 1, (self.blocks, self.groups)).transpose(0, 3, 1, 4, 2, 5)
        return whole.flatten(0, 3).flatten(1)


class _BetweenColumns:
    """Keeps the errors so far, and gives what a block's earlier groups feed into its next."""

    def __init__(self, grid: Grid, factors: Factors | None, rows: int) -> None:
        self._factors, size, groups = factors, grid.size, mx.arange(grid.groups)
        if factors is None:
            self._pivots = mx.ones((grid.matrices, grid.groups, size))
            self._within = mx.broadcast_to(mx.eye(size), (*self._pivots.shape, size))
            return
        self._pivots = mx.unflatten(factors.pivots, 1, (-1, size))
        self._within = mx.unflatten(factors.feedback, 2, (-1, size))[:, groups, groups]
        self._errors = mx.zeros((grid.matrices, grid.blocks, grid.groups, size, rows))

    def columns(self, aims: mx.array, blocks: slice, groups: slice) -> Columns:
        carried, size = mx.zeros_like(aims), aims.shape[-1]
        if self._factors and (done := groups.stop - 1):  # what is not rounded yet has no error
            errors = self._errors.flatten(2, 3)[:, blocks, : done * size]
            carried = errors.swapaxes(2, 3) @ self._factors.feedback[:, groups, : done * size]
        return Columns(
            weight=aims.reshape(-1, size),
            carried=carried.reshape(-1, size),
            feedback=self._within[:, groups].reshape(-1, size),
            pivots=self._pivots[:, groups].flatten(),
        )

    def note(self, errors: mx.array, cells: tuple[Any, ...]) -> None:
        if self._factors:
            self._errors[cells] = errors.swapaxes(-1, -2)


class _BetweenRows:
    """For each block, what those ahead of it have fed into the group that it is at."""

    def __init__(self, grid: Grid, feedback: mx.array) -> None:
        self._grid, self._numbers = grid, mx.arange(grid.blocks)
        by_block = mx.unflatten(feedback, 1, (grid.blocks, -1)).swapaxes(0, 1)
        self._feedback = mx.contiguous(by_block)  # (blocks, slabs, a block's rows, a slab's)
        self._nothing = mx.zeros((grid.matrices, 1, grid.slabs, feedback.shape[1], grid.size))
        self._pending = self._nothing  # into all the rows of that group

    def shifts(self, blocks: slice) -> mx.array:
        by_block = mx.unflatten(self._pending, 3, (self._grid.blocks, -1))
        own = by_block[:, self._numbers[: blocks.stop - blocks.start], :, self._numbers[blocks]]
        return own.swapaxes(0, 1).flatten(2, 3)  # the two indices came first

    def hand_on(self, errors: mx.array, blocks: slice, groups: slice) -> None:
        errors = mx.unflatten(errors, 2, (self._grid.slabs, -1))
        pending = self._pending + self._feedback[blocks].swapaxes(2, 3) @ errors
        parts = [pending[:, 1:] if blocks.start == 0 else pending]  # that group is finished
        parts += [self._nothing] * (groups.stop < self._grid.groups)
        self._pending = mx.concatenate(parts, axis=1)


def round_in_turn(
    cells: mx.array,
    grid: Grid,
    factors: Factors | None,
    row_feedback: mx.array | None,
    rounding: Callable[[Columns], Rounded],
) -> tuple[mx.array, Tensors]:
    """The codes and the ranges of `cells`, which `grid` has cut."""
    columns = _BetweenColumns(grid, factors, cells.shape[3])
    rows = None if row_feedback is None else _BetweenRows(grid, row_feedback)
    codes, ranges = [], []
    for diagonal in grid.diagonals:
        taken = cells[index := grid.cells(diagonal)]
        aims = taken.reshape(grid.matrices, -1, *cells.shape[3:])
        if rows:
            aims = aims + (shifts := rows.shifts(diagonal.blocks))
        rounded = rounding(columns.columns(aims, *diagonal))
        codes.append(rounded.codes)
        ranges.append(rounded.ranges)
        mx.async_eval(rounded.codes, rounded.ranges)  # or every step's candidates would be held
        mx.eval(codes[-3:-2])  # a GPU keeps the arrays of all the steps that it has yet to run
        columns.note(rounded.errors.reshape(taken.shape), index)
        if rows:
            rows.hand_on(rounded.errors.reshape(aims.shape) - shifts, *diagonal)
    return grid.joined(codes), {k: grid.joined([step[k] for step in ranges]) for k in ranges[0]}
