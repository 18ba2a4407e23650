"""Layers that read one input, and what rotating them gives."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import numpy as np

from ...quant.covariance import Covariance
from ...rotate.balance import FOR_ROUNDING, FOR_SOLVER, Transform, balancing_scales
from ...rotate.rows import Tensor, rows_of
from ..calibrate.layerwise import Stage
from ..calibrate.statistics import RoutedInputs, Statistics
from ..recipe import Target

_UNSEEN_SHARE = 0.1  # of other text, that is taken to be spread evenly over the vocabulary

# What a change to a layer's rows makes of the covariance of their gradients, if that is known.
RowChange = Callable[[Covariance], Covariance | None]


@dataclass(frozen=True, eq=False)
class Group:
    """Layers that read one input, and what calibration saw of it, if anything."""

    paths: tuple[str, ...]
    statistics: Statistics | None
    transform: Transform | None = None  # from the input that was seen to the one that is read

    def hessian(self, experts: range | None = None) -> mx.array | None:
        """With `experts`, a stack of theirs. Layers of another kind have only the one."""
        if (statistics := self.statistics) is None:
            return None
        if experts is not None and isinstance(statistics, RoutedInputs):
            seen = statistics.hessians(experts)
        else:
            seen = statistics.hessian()
        seen = statistics.channels().damped(seen, isinstance(statistics, RoutedInputs))
        return self.transform.of_hessian(seen) if self.transform else seen

    def sample(self) -> mx.array:
        assert self.statistics is not None
        seen = self.statistics.sample().astype(mx.float32)
        return self.transform.of_inputs(seen) if self.transform else seen


@dataclass(frozen=True)
class RotatedGroup:
    group: Group
    tensors: dict[str, Tensor]  # they take the place of the stage's own, or come on top of them
    records: list[dict[str, Any]] = field(default_factory=list)  # of run-time transforms
    rows: dict[str, RowChange] = field(default_factory=dict)  # by the path of any layer


def groups_of(stage: Stage, paths: Collection[str]) -> list[Group]:
    """`paths` by shared input, in the order of the forward pass. Unseen layers come last."""
    groups = [
        Group(tuple(path for path in members if path in paths), statistics)
        for members, statistics in stage.inputs.items()
    ]
    seen = {path for group in groups for path in group.paths}
    return [g for g in groups if g.paths] + [Group((p,), None) for p in paths if p not in seen]


def mean_over_rows(stage: Stage, weight: Tensor, squared: bool = False) -> mx.array:
    """Where rows are tokens, each counts as often as it occurs. Frequent ones look different."""
    rows, counts = rows_of(weight), stage.token_counts
    shares = np.full(len(rows), 1 / len(rows))
    if not stage.path and len(rows) == len(counts):
        shares = (1 - _UNSEEN_SHARE) * counts / counts.sum() + _UNSEEN_SHARE * shares
    mean = mx.zeros(rows.shape[-1])
    for span in rows.slices():
        part = rows[span]
        mean += mx.array(shares[span]) @ (part * part if squared else part)
        mx.eval(mean)
    return mean


def column_energy(stage: Stage, weight: Tensor) -> mx.array:
    return mean_over_rows(stage, weight, squared=True)


def energies(stage: Stage, group: Group) -> tuple[mx.array, mx.array]:
    """The mean square of each channel, in the weights and in the input."""
    weights = [stage.weights[f"{path}.weight"] for path in group.paths]
    in_weights = mx.stack([column_energy(stage, w) * w.size for w in weights]).sum(axis=0)
    return in_weights, group.statistics.energy() if group.statistics else mx.ones_like(in_weights)


def input_scales(target: Target, in_weights: mx.array, in_inputs: mx.array) -> mx.array:
    # The solver cannot undo the error of coarse activations.
    solved = target.scheme and target.act_bits != 4
    return balancing_scales(in_weights, in_inputs, FOR_SOLVER if solved else FOR_ROUNDING)


def transformed(stage: Stage, group: Group, transform: Transform) -> RotatedGroup:
    """The group with the weights that read its input through `transform`."""
    names = (f"{path}.weight" for path in group.paths)
    tensors: dict[str, Tensor] = {
        name: rows_of(stage.weights[name]).then(transform.of_weight) for name in names
    }
    return RotatedGroup(replace(group, transform=transform), tensors)
