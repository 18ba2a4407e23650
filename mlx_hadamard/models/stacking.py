"""Stacks linear layers that read one input, so that they run as one matmul."""

from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..kernels import Projection
from ..quant.codecs.registry import stack
from .baseline import Baseline
from .layers import matrix_of, rotation_of


def same_rotation(first: nn.Module, other: nn.Module) -> bool:
    ours, theirs = rotation_of(first), rotation_of(other)
    if ours is None or theirs is None:
        return ours is theirs
    return ours.block == theirs.block and bool(mx.array_equal(ours.multiplier, theirs.multiplier))


def _stacked(layers: list[nn.Module]) -> Projection | None:
    """None unless they are alike."""
    alike = all(same_rotation(layers[0], other) for other in layers[1:])
    if not alike or (matrix := stack(list(map(matrix_of, layers)))) is None:
        return None
    return Projection(None, rotation_of(layers[0]), matrix)


def _share(layers: list[nn.Module], stacked: Projection) -> None:
    """Each layer keeps a view of its rows, so no memory is added."""
    matrix, rotation = stacked.matrix, stacked.rotation
    arrays = matrix.tensors | ({} if matrix.bias is None else {"bias": matrix.bias})
    for name, whole in arrays.items():
        start = 0
        for layer in layers:
            end = start + len(layer[name])
            layer[name], start = whole[start:end], end
    mx.eval(arrays, layers, rotation.multiplier if rotation else [])


class _Stack(NamedTuple):
    layers: list[nn.Module]
    projection: Projection
    baseline: Baseline


class Stacks:
    """Stacking replaces the layers' arrays. So it ends once a user may hold one, and edit it."""

    def __init__(self) -> None:
        self._made: list[_Stack] = []
        self._new: list[tuple[list[nn.Module], Projection]] = []
        self.closed = False

    def of(self, layers: list[nn.Module]) -> Projection | None:
        if len(layers) == 1:
            return Projection(None, rotation_of(layers[0]), matrix_of(layers[0]))
        for known, found in (*self._new, *(made[:2] for made in self._made)):
            if known[0] is layers[0] and [*map(id, known)] == [*map(id, layers)]:
                return found
        if self.closed or (projection := _stacked(layers)) is None:
            return None
        self._new.append((layers, projection))
        return projection

    def settle(self) -> None:
        """Make the new stacks. Until then, their arrays may be moved."""
        while self._new:
            _share(*(new := self._new.pop()))
            self._made.append(_Stack(*new, Baseline(new[0])))

    def drop_changed(self) -> None:
        self._made = [made for made in self._made if made.baseline.same_arrays()]
