"""`--rotation fused`, second half: changes to a layer's input that the layers before can absorb.

A norm absorbs scales in its gain, a gated MLP in the rows of `up`, and attention in its values.
Folding scales this way is from "AWQ" (Lin et al., 2023).

The channels inside an MLP can also have any order. Sorted by the size of their weights, those that
share a scale are alike, so a few large ones no longer coarsen the grid of every group.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx

from ...models.family import Family
from ...models.layers import LINEARS
from ...rotate.balance import Transform, balancing_scales
from ...rotate.rows import Tensor, as_array
from ..calibrate.layerwise import Stage
from ..job import Job
from .attention import fusable_output, rotate_values
from .groups import Group, RotatedGroup, energies, transformed

_USUAL_MLP = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class _Sorting(Transform):
    """Scales, and then another order."""

    order: mx.array

    def of_inputs(self, x: mx.array) -> mx.array:
        return super().of_inputs(x)[..., self.order]

    def of_weight(self, weight: mx.array) -> mx.array:
        return super().of_weight(weight)[..., self.order]


@dataclass(frozen=True)
class _MLP:
    inputs: list[str]  # their rows are its channels, once or twice over
    linear_in_last: bool  # its output is in proportion to the last of those rows


def _mlps(stage: Stage, family: Family | None) -> dict[str, _MLP]:
    """By the path of the output layer."""
    if family is None:
        return {
            f"{path}.{_USUAL_MLP[-1]}": _MLP([f"{path}.{name}" for name in _USUAL_MLP[:-1]], False)
            for path, module in stage.modules.items()
            if module.keys() == set(_USUAL_MLP)
            and not stage.read_directly & {f"{path}.{name}" for name in _USUAL_MLP}
        }
    found = {}
    for each in family.sublayers(stage.modules[stage.path]) if stage.path else ():
        if each.gated or each == family.mlp:
            parent = f"{stage.path}.{each.module}"
            inputs = [f"{parent}.{name}" for name in each.inputs]
            found[f"{parent}.{each.output}"] = _MLP(inputs, each.gated)
    return found


def _into_rows(stage: Stage, group: Group, mlp: _MLP) -> RotatedGroup:
    in_weights, in_inputs = energies(stage, group)
    width = len(in_weights)
    scales = balancing_scales(in_weights, in_inputs) if mlp.linear_in_last else mx.ones(width)
    order = mx.arange(width)
    if isinstance(stage.modules[group.paths[0]], LINEARS):  # experts have no channel in common
        order = mx.argsort(in_weights / mx.square(scales.astype(mx.float32)))
    elif not mlp.linear_in_last:
        return RotatedGroup(group, {})
    tensors: dict[str, Tensor] = {}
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
        if f"{path}.bias" in stage.weights:
            tensors[f"{path}.bias"] = as_array(stage.weights[f"{path}.bias"])[..., rows] * factors
    down = transformed(stage, group, _Sorting(mx.ones(width), scales, 1, order))
    return replace(down, tensors=down.tensors | tensors)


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
    stage: Stage, groups: list[Group], norm: str, readers: list[str], offset: int, dtype: mx.Dtype
) -> tuple[list[Group], dict[str, Tensor]]:
    reading = [group for group in groups if group.paths[0] in readers]
    if not reading:
        return groups, {}
    together = Group(tuple(path for g in reading for path in g.paths), reading[0].statistics)
    scales = balancing_scales(*energies(stage, together))
    weight, scales = _scaled_gain(as_array(stage.weights[f"{norm}.weight"]), scales, offset, dtype)
    transform = Transform(mx.ones(scales.shape), scales, 1)
    tensors = transformed(stage, Group(tuple(readers), None), transform).tensors  # routers too
    tensors[f"{norm}.weight"] = weight
    if f"{norm}.bias" in stage.weights:
        tensors[f"{norm}.bias"] = as_array(stage.weights[f"{norm}.bias"]) * scales
    return [replace(g, transform=transform) if g in reading else g for g in groups], tensors


def _readers(stage: Stage, family: Family | None, job: Job) -> dict[str, list[str]]:
    """By the path of each norm that can absorb scales, the layers that read it."""
    if family is None:
        found = job.source.layout.norm_readers.items()
        return {norm: paths for norm, paths in found if {norm, *paths} <= stage.modules.keys()}
    if not stage.path:  # a tied embedding cannot be scaled
        paths = {path.rpartition(".")[2]: path for path in stage.modules}
        return {paths[family.final_norm]: [paths[family.head]]} if family.head in paths else {}
    readers: dict[str, list[str]] = defaultdict(list)
    for sublayer in family.sublayers(stage.modules[stage.path]):
        inputs = (f"{stage.path}.{sublayer.module}.{name}" for name in sublayer.inputs)
        readers[f"{stage.path}.{sublayer.norm}"] += filter(stage.modules.__contains__, inputs)
    return readers


def fold_scales(
    stage: Stage, groups: list[Group], family: Family | None, job: Job
) -> Iterator[RotatedGroup]:
    """The first group comes with all the new tensors: they depend on one another."""
    mlps, offset = _mlps(stage, family), int(bool(family and family.unit_offset_norms))
    tensors: dict[str, Tensor] = {}
    groups = list(groups)
    for index, group in enumerate(groups):  # rows first, because they change the columns' energy
        if family and group.paths[0] == fusable_output(stage, family):
            folded = rotate_values(stage.with_tensors(tensors), group, family, job.target)
        elif group.paths[0] in mlps.keys() - job.kept_experts.keys():
            folded = _into_rows(stage.with_tensors(tensors), group, mlps[group.paths[0]])
        else:
            continue
        groups[index], tensors = folded.group, tensors | folded.tensors
    for norm, readers in _readers(stage, family, job).items():
        if job.kept_experts.keys() & readers:
            continue
        current = stage.with_tensors(tensors)
        groups, scaled = _into_norm(current, groups, norm, readers, offset, job.dtype)
        tensors |= scaled
    for group in groups:
        yield RotatedGroup(group, tensors)
        tensors = {}
