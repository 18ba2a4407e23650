"""`--rotation fused`, second half: input scales that the layers before can absorb.

A norm absorbs them in its gain, a gated MLP in the rows of `up`, and attention in its values.
Folding scales this way is from "AWQ" (Lin et al., 2023).
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx

from ...models.families import Family, Sublayer
from ...rotate.balance import Transform, balancing_scales
from ...rotate.rows import Tensor, as_array
from ..calibrate.layerwise import Stage
from ..recipe import Target
from .attention import rotate_values, value_output
from .groups import Group, RotatedGroup, energies, transformed


def _scaling(scales: mx.array) -> Transform:
    return Transform(mx.ones(scales.shape), scales, 1)


def _paths(stage: Stage, sublayer: Sublayer) -> list[str]:
    return [f"{stage.path}.{sublayer.module}.{name}" for name in sublayer.inputs]


def _into_up_rows(stage: Stage, group: Group, sublayer: Sublayer) -> RotatedGroup:
    scales, up = balancing_scales(*energies(stage, group)), _paths(stage, sublayer)[-1]
    rows = stage.weights[f"{up}.weight"].shape[-2]
    by_row = mx.concatenate([mx.ones((rows - len(scales),)), scales])
    tensors = {f"{up}.weight": as_array(stage.weights[f"{up}.weight"]) * by_row[:, None]}
    if f"{up}.bias" in stage.weights:
        tensors[f"{up}.bias"] = as_array(stage.weights[f"{up}.bias"]) * by_row
    down = transformed(stage, group, _scaling(scales))
    return replace(down, tensors=down.tensors | tensors)


def _into_norm(
    stage: Stage, groups: list[Group], norm: str, readers: list[str]
) -> tuple[list[Group], dict[str, Tensor]]:
    reading = [group for group in groups if group.paths[0] in readers]
    if not reading:
        return groups, {}
    together = Group(tuple(path for g in reading for path in g.paths), reading[0].statistics)
    transform = _scaling(balancing_scales(*energies(stage, together)))
    tensors = transformed(stage, Group(tuple(readers), None), transform).tensors  # routers too
    for name in {f"{norm}.weight", f"{norm}.bias"} & stage.weights.keys():
        tensors[name] = as_array(stage.weights[name]) * transform.multiplier
    return [replace(g, transform=transform) if g in reading else g for g in groups], tensors


def _readers(stage: Stage, family: Family) -> dict[str, list[str]]:
    """By the path of each norm that can absorb scales, the layers that read it."""
    if not stage.path:  # a tied embedding cannot be scaled
        paths = {path.rpartition(".")[2]: path for path in stage.modules}
        return {paths[family.final_norm]: [paths[family.head]]} if family.head in paths else {}
    readers: dict[str, list[str]] = defaultdict(list)
    for sublayer in family.sublayers(stage.modules[stage.path]):
        readers[f"{stage.path}.{sublayer.norm}"] += _paths(stage, sublayer)
    return readers


def fold_scales(
    stage: Stage, groups: list[Group], family: Family, target: Target
) -> Iterator[RotatedGroup]:
    """The first group comes with all the new tensors: they depend on one another."""
    sublayers = family.sublayers(stage.modules[stage.path]) if stage.path else []
    gated = {f"{stage.path}.{each.module}.{each.output}": each for each in sublayers if each.gated}
    tensors: dict[str, Tensor] = {}
    groups = list(groups)
    for index, group in enumerate(groups):  # rows first, because they change the columns' energy
        if group.paths[0] == value_output(stage, family):
            folded = rotate_values(stage.with_tensors(tensors), group, family, target)
        elif group.paths[0] in gated:
            folded = _into_up_rows(stage.with_tensors(tensors), group, gated[group.paths[0]])
        else:
            continue
        groups[index], tensors = folded.group, tensors | folded.tensors
    for norm, readers in _readers(stage, family).items():
        groups, scaled = _into_norm(stage.with_tensors(tensors), groups, norm, readers)
        tensors |= scaled
    for group in groups:
        yield RotatedGroup(group, tensors)
        tensors = {}
