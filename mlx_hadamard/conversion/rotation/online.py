"""`--rotation online`: each group of layers gets a transform that runs on its input."""

from collections.abc import Iterator

import mlx.core as mx

from ...models.family import Family
from ...models.layers import EMBEDDINGS, ROTATABLE
from ...rotate.balance import Transform, seeded_signs
from ...rotate.hadamard import block_for
from ...rotate.rows import Tensor, rows_of
from ..calibrate.layerwise import Stage
from ..recipe import Target
from .attention import described_values, rotate_values
from .groups import (
    Group,
    RotatedGroup,
    column_energy,
    energies,
    input_scales,
    mean_over_rows,
    transformed,
)

_LEAST_MEAN_ENERGY = 0.05


def _centred(stage: Stage, path: str) -> dict[str, Tensor]:
    """The mean row stored apart, if that is worth it. It is 90% of the energy of Pythia's head."""
    weight = rows_of(stage.weights[f"{path}.weight"])
    if len(weight.shape) != 2:
        return {}
    mean = mean_over_rows(stage, weight)
    if mx.square(mean).sum() < _LEAST_MEAN_ENERGY * column_energy(stage, weight).sum():
        return {}
    return {f"{path}.weight": weight.then(lambda rows: rows - mean), f"{path}.row_mean": mean}


def _rotate(stage: Stage, group: Group, target: Target) -> RotatedGroup:
    owner = group.paths[0]
    # A layer that is never called may have its weight read directly, which a transform breaks.
    if not isinstance(stage.modules[owner], EMBEDDINGS if group.statistics is None else ROTATABLE):
        return RotatedGroup(group, {})
    tensors: dict[str, Tensor] = {}
    for path in group.paths if target.scheme and not stage.path else ():
        tensors |= _centred(stage, path)
    stage = stage.with_tensors(tensors)
    scales = input_scales(target, *energies(stage, group))
    signs, block = seeded_signs(len(scales), target.seed, owner), block_for(len(scales))
    rotated = transformed(stage, group, Transform(signs, scales, block))
    if target.format.format_version >= 3:  # from then on, they may be bytes
        signs = signs.astype(mx.int8)
    tensors |= rotated.tensors | {f"{owner}.signs": signs, f"{owner}.input_scales": scales}
    records = []
    for path in group.paths:
        shared = {} if path == owner else {"shares": owner}
        marks = {"centred": True} if f"{path}.row_mean" in tensors else {}
        records.append({"path": path, "block": block, **shared, **marks})
    return RotatedGroup(rotated.group, tensors, records)


def rotate_online(
    stage: Stage, groups: list[Group], family: Family | None, target: Target
) -> Iterator[RotatedGroup]:
    fold = described_values(stage, family)
    folded = fold.consumers if fold else None
    # Values first: their new rows belong in the statistics of their own input's transform.
    for group in sorted(groups, key=lambda group: group.paths != folded):
        if fold and group.paths == folded:
            values = rotate_values(stage, group, fold, target)
            stage = stage.with_tensors(values.tensors)
            yield values
        else:
            yield _rotate(stage, group, target)
