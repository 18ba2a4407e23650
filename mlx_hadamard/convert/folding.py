"""`--rotation fused`, second half: input scales that the layers before can absorb.

A norm absorbs them in its gain, a gated MLP in the rows of `up`, and attention in its values.
"""

import mlx.core as mx

from ..models.config import Config
from ..models.families import Family, Sublayer, family_of
from ..rotate.balance import Transform, balancing_scales
from .recipe import Recipe
from .rotation import Group, apply_transform, energies, rotate_values, value_output
from .stream import Stage


def _scaling(scales: mx.array) -> Transform:
    return Transform(mx.ones(scales.shape), scales, 1)


def _paths(stage: Stage, sublayer: Sublayer) -> list[str]:
    return [f"{stage.path}.{sublayer.module}.{name}" for name in sublayer.inputs]


def _into_up_rows(stage: Stage, group: Group, sublayer: Sublayer) -> Group:
    scales, up = balancing_scales(*energies(stage, group)), _paths(stage, sublayer)[-1]
    rows = stage.weights[f"{up}.weight"].shape[-2]
    by_row = mx.concatenate([mx.ones((rows - len(scales),)), scales])
    stage.weights[f"{up}.weight"] = stage.weights[f"{up}.weight"] * by_row[:, None]
    if f"{up}.bias" in stage.weights:
        stage.weights[f"{up}.bias"] = stage.weights[f"{up}.bias"] * by_row
    return apply_transform(stage, group, _scaling(scales))


def _into_norm(stage: Stage, groups: list[Group], norm: str, readers: list[str]) -> list[Group]:
    reading = [group for group in groups if group.paths[0] in readers]
    if not reading:
        return groups
    together = Group(tuple(path for g in reading for path in g.paths), reading[0].statistics)
    transform = _scaling(balancing_scales(*energies(stage, together)))
    for name in {f"{norm}.weight", f"{norm}.bias"} & stage.weights.keys():
        stage.weights[name] = stage.weights[name] * transform.multiplier
    apply_transform(stage, Group(tuple(readers), None), transform)  # routers read the norm too
    return [Group(g.paths, g.statistics, transform) if g in reading else g for g in groups]


def _outside_blocks(stage: Stage, groups: list[Group], family: Family) -> list[Group]:
    paths = {path.rpartition(".")[2]: path for path in stage.modules}
    if family.head not in paths:  # a tied table cannot be scaled
        return groups
    return _into_norm(stage, groups, paths[family.final_norm], [paths[family.head]])


def fold_scales(stage: Stage, groups: list[Group], config: Config, recipe: Recipe) -> list[Group]:
    family = family_of(config)
    assert family is not None
    if not stage.path:
        return _outside_blocks(stage, groups, family)
    sublayers = family.sublayers(stage.modules[stage.path])
    gated = {f"{stage.path}.{each.module}.{each.output}": each for each in sublayers if each.gated}

    def into_rows(group: Group) -> Group:
        if group.paths[0] == value_output(stage, family):
            return rotate_values(stage, group, config, recipe)
        sublayer = gated.get(group.paths[0])
        return _into_up_rows(stage, group, sublayer) if sublayer else group

    groups = list(map(into_rows, groups))  # first, because new rows change the columns' energy
    for norm in dict.fromkeys(each.norm for each in sublayers):
        readers = [path for each in sublayers if each.norm == norm for path in _paths(stage, each)]
        groups = _into_norm(stage, groups, f"{stage.path}.{norm}", readers)
    return groups
