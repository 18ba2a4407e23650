"""`--rotation fused`, second half: changes to a layer's input that the layers before can absorb.

A norm absorbs scales in its gain, a gated MLP in the rows of `up`, and attention in its values.
Folding scales this way is from "AWQ" (Lin et al., 2023).

The channels inside an MLP can also have any order. Sorted by the size of their weights, those that
share a scale are alike, so a few large ones no longer coarsen the grid of every group.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx

from ...models.layers import LINEARS
from ...quant.covariance import Covariance
from ...rotate.balance import Transform, balancing_scales
from ...rotate.rows import Tensor, as_array
from ..calibrate.layerwise import Stage
from ..job import Job
from ..wiring.folds import Channels, Gain, Values
from .attention import rotate_values
from .groups import Group, RotatedGroup, RowChange, energies, transformed


@dataclass(frozen=True)
class _Sorting(Transform):
    """Scales, and then another order."""

    order: mx.array

    def of_inputs(self, x: mx.array) -> mx.array:
        return super().of_inputs(x)[..., self.order]

    def of_weight(self, weight: mx.array) -> mx.array:
        return super().of_weight(weight)[..., self.order]


def _with_new_rows(order: mx.array, factors: mx.array, found: Covariance) -> Covariance:
    return found.renumbered(order).scaled(factors)


def _into_rows(stage: Stage, group: Group, mlp: Channels) -> RotatedGroup:
    in_weights, in_inputs = energies(stage, group)
    width = len(in_weights)
    scales = balancing_scales(in_weights, in_inputs) if mlp.linear_in_last else mx.ones(width)
    order = mx.arange(width)
    if isinstance(stage.modules[group.paths[0]], LINEARS):  # experts have no channel in common
        order = mx.argsort(in_weights / mx.square(scales.astype(mx.float32)))
    elif not mlp.linear_in_last:
        return RotatedGroup(group, {})
    tensors: dict[str, Tensor] = {}
    changes: dict[str, RowChange] = {}
    for path in mlp.inputs:
        count = stage.weights[f"{path}.weight"].shape[-2]
        rows = mx.concatenate([start + order for start in range(0, count, width)])
        factors = mx.ones(count)
        if path == mlp.inputs[-1]:
            factors[-width:] = scales[order]
        elif stage.weights[f"{path}.weight"].shape[:-2]:
            continue  # a stack of experts, which would only be widened
        weight = as_array(stage.weights[f"{path}.weight"])
        tensors[f"{path}.weight"] = weight[..., rows, :] * factors[:, None]
        changes[path] = partial(_with_new_rows, rows, factors)
        if f"{path}.bias" in stage.weights:
            tensors[f"{path}.bias"] = as_array(stage.weights[f"{path}.bias"])[..., rows] * factors
    down = transformed(stage, group, _Sorting(mx.ones(width), scales, 1, order))
    return replace(down, tensors=down.tensors | tensors, rows=changes)


def _scaled_gain(
    weight: mx.array, scales: mx.array, offset: int, dtype: mx.Dtype
) -> tuple[mx.array, mx.array]:
    """A norm's new weight as `dtype` holds it, and the scales that this really amounts to.

    The gain is `offset + weight`. With an offset, a small gain keeps only a few of its bits.
    """
    gain = offset + weight.astype(mx.float32)
    stored = ((gain * scales).astype(dtype) - offset).astype(mx.float32)
    usable = (gain != 0) & (offset + stored != 0) & mx.isfinite(stored)
    return mx.where(usable, stored, weight), mx.where(usable, (offset + stored) / gain, 1)


def _into_norm(
    stage: Stage, groups: list[Group], fold: Gain, dtype: mx.Dtype
) -> tuple[list[Group], dict[str, Tensor]]:
    norm, readers, offset = fold.norm, fold.consumers, fold.offset
    reading = [group for group in groups if group.paths[0] in readers]
    if not reading:
        return groups, {}
    together = Group(tuple(path for g in reading for path in g.paths), reading[0].statistics)
    scales = balancing_scales(*energies(stage, together))
    weight, scales = _scaled_gain(as_array(stage.weights[f"{norm}.weight"]), scales, offset, dtype)
    transform = Transform(mx.ones(scales.shape), scales, 1)
    tensors = transformed(stage, Group(readers, None), transform).tensors  # routers too
    tensors[f"{norm}.weight"] = weight
    if f"{norm}.bias" in stage.weights:
        tensors[f"{norm}.bias"] = as_array(stage.weights[f"{norm}.bias"]) * scales
    return [replace(g, transform=transform) if g in reading else g for g in groups], tensors


def fold_scales(stage: Stage, groups: list[Group], job: Job) -> Iterator[RotatedGroup]:
    """The first group comes with all the new tensors: they depend on one another."""
    folds = [
        fold for fold in job.source.folds if job.kept_experts.keys().isdisjoint(fold.consumers)
    ]
    by_consumer = {path: fold for fold in folds for path in fold.consumers}
    tensors: dict[str, Tensor] = {}
    rows: dict[str, RowChange] = {}
    groups = list(groups)
    for index, group in enumerate(groups):  # rows first, because they change the columns' energy
        match by_consumer.get(group.paths[0]):
            case Values() as values:
                folded = rotate_values(stage.with_tensors(tensors), group, values, job.target)
            case Channels() as mlp:
                folded = _into_rows(stage.with_tensors(tensors), group, mlp)
            case _:
                continue
        groups[index], tensors = folded.group, tensors | folded.tensors
        rows |= folded.rows
    for fold in folds:
        if isinstance(fold, Gain) and fold.norm in stage.modules:
            groups, scaled = _into_norm(stage.with_tensors(tensors), groups, fold, job.dtype)
            tensors |= scaled
    for group in groups:
        yield RotatedGroup(group, tensors, rows=rows)
        tensors, rows = {}, {}
