"""Rotates the weights of one stage, and says how each layer's input now differs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ..models.config import Config
from ..models.families import Family, family_of
from ..models.heads import head_counts
from ..models.intercept import ROTATABLE, TABLES
from ..rotate.balance import (
    FOR_ROUNDING,
    FOR_SOLVER,
    Transform,
    balancing_scales,
    seeded_signs,
)
from ..rotate.hadamard import block_for
from ..rotate.values import fold_into_values, shared_by_key_head
from .recipe import Recipe
from .statistics import Statistics
from .stream import Stage

_ROWS_AT_ONCE = 4096
_LEAST_MEAN_ENERGY = 0.05
_UNSEEN_SHARE = 0.1  # of other text, that is taken to be spread evenly over the vocabulary


@dataclass(frozen=True, eq=False)
class Group:
    """Layers that read one input, and what calibration saw of it, if anything."""

    paths: tuple[str, ...]
    statistics: Statistics | None
    transform: Transform | None = None  # from the input that was seen to the one that is read

    def hessian(self, expert: int | None = None) -> mx.array | None:
        seen = self.statistics.hessian(expert) if self.statistics else None
        return self.transform.of_hessian(seen) if self.transform and seen is not None else seen

    def sample(self) -> mx.array:
        assert self.statistics is not None
        seen = self.statistics.sample().astype(mx.float32)
        return self.transform.of_inputs(seen) if self.transform else seen


def groups_of(stage: Stage, paths: Collection[str]) -> list[Group]:
    """`paths` by shared input, in the order of the forward pass. Unseen layers come last."""
    groups = [
        Group(tuple(path for path in members if path in paths), statistics)
        for members, statistics in stage.inputs.items()
    ]
    seen = {path for group in groups for path in group.paths}
    return [g for g in groups if g.paths] + [Group((p,), None) for p in paths if p not in seen]


def _mean_over_rows(stage: Stage, weight: mx.array, squared: bool = False) -> mx.array:
    """Where rows are tokens, each counts as often as it occurs. Frequent ones look different."""
    rows, counts = weight.reshape(-1, weight.shape[-1]), stage.token_counts
    shares = np.full(len(rows), 1 / len(rows))
    if not stage.path and len(rows) == len(counts):
        shares = (1 - _UNSEEN_SHARE) * counts / counts.sum() + _UNSEEN_SHARE * shares
    mean = mx.zeros(rows.shape[1])
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE].astype(mx.float32)
        mean += mx.array(shares[start : start + len(part)]) @ (part * part if squared else part)
        mx.eval(mean)
    return mean


def _column_energy(stage: Stage, weight: mx.array) -> mx.array:
    return _mean_over_rows(stage, weight, squared=True)


def energies(stage: Stage, group: Group) -> tuple[mx.array, mx.array]:
    """The mean square of each channel, in the weights and in the input."""
    weights = [stage.weights[f"{path}.weight"] for path in group.paths]
    in_weights = mx.stack([_column_energy(stage, w) * w.size for w in weights]).sum(axis=0)
    return in_weights, group.statistics.energy() if group.statistics else mx.ones_like(in_weights)


def _scales(recipe: Recipe, in_weights: mx.array, in_inputs: mx.array) -> mx.array:
    solved = recipe.grid and recipe.act_bits != 4  # nothing undoes the error of coarse activations
    return balancing_scales(in_weights, in_inputs, FOR_SOLVER if solved else FOR_ROUNDING)


def _centre(stage: Stage, path: str) -> bool:
    """Store the mean row apart, if it is worth it. It is 90% of the energy of Pythia's head."""
    weight = stage.weights[f"{path}.weight"]
    if weight.ndim != 2:
        return False
    mean = _mean_over_rows(stage, weight)
    if mx.square(mean).sum() < _LEAST_MEAN_ENERGY * _column_energy(stage, weight).sum():
        return False
    stage.weights[f"{path}.weight"], stage.weights[f"{path}.row_mean"] = weight - mean, mean
    return True


def apply_transform(stage: Stage, group: Group, transform: Transform) -> Group:
    for path in group.paths:
        stage.weights[f"{path}.weight"] = transform.of_weight(stage.weights[f"{path}.weight"])
    return Group(group.paths, group.statistics, transform)


def value_output(stage: Stage, family: Family | None) -> str | None:
    """The attention's output layer, if the value heads can take over its transform."""
    if family is None or not family.plain or not stage.path:
        return None
    return f"{stage.path}.{family.attention.module}.{family.attention.output}"


def rotate_values(stage: Stage, group: Group, config: Config, recipe: Recipe) -> Group:
    """Transform the input of the attention's output layer inside the value weights."""
    family = family_of(config)
    assert family is not None
    attention = f"{stage.path}.{family.attention.module}"
    queries, keys, size = head_counts(stage.modules[attention], family)

    scales = _scales(recipe, *(shared_by_key_head(e, keys, size) for e in energies(stage, group)))
    per_key = Transform(
        seeded_signs(keys * size, recipe.seed, attention), scales, block_for(size, 128)
    )
    for name in ("weight", "bias"):
        key = f"{attention}.{family.attention.inputs[-1]}.{name}"
        if key in stage.weights:
            rows = stage.weights[key]
            stage.weights[key] = fold_into_values(rows, per_key, size, family.interleaved_heads)

    def per_query(x: mx.array) -> mx.array:
        return mx.repeat(x.reshape(keys, size), queries // keys, axis=0).flatten()

    return apply_transform(
        stage, group, Transform(per_query(per_key.signs), per_query(scales), per_key.block)
    )


class OnlineRotation:
    """Gives each group of layers a transform that runs on its input."""

    def __init__(self, config: Config, recipe: Recipe, manifest: list[dict[str, Any]]) -> None:
        self._config, self._recipe, self.manifest = config, recipe, manifest

    def __call__(self, stage: Stage, groups: list[Group]) -> Iterator[Group]:
        """One group at a time, so that each can be packed before the next is widened to float32."""
        folded = (value_output(stage, family_of(self._config)),)
        # Values first: their new rows belong in the statistics of their own input's transform.
        for group in sorted(groups, key=lambda group: group.paths != folded):
            if group.paths == folded:
                yield rotate_values(stage, group, self._config, self._recipe)
            else:
                yield self._rotate(stage, group)

    def _rotate(self, stage: Stage, group: Group) -> Group:
        owner = group.paths[0]
        module = stage.modules[owner]
        # A layer that is never called may have its weight read directly, which a transform breaks.
        if not isinstance(module, TABLES if group.statistics is None else ROTATABLE):
            return group
        quantized_outside_blocks = self._recipe.grid is not None and not stage.path
        centred = [
            path for path in group.paths if quantized_outside_blocks and _centre(stage, path)
        ]
        scales = _scales(self._recipe, *energies(stage, group))
        width = len(scales)
        transform = Transform(
            seeded_signs(width, self._recipe.seed, owner), scales, block_for(width)
        )
        stage.weights[f"{owner}.signs"] = transform.signs
        stage.weights[f"{owner}.input_scales"] = scales
        for path in group.paths:
            shared = {} if path == owner else {"shares": owner}
            marks = {"centred": True} if path in centred else {}
            self.manifest.append({"path": path, "block": transform.block, **shared, **marks})
        return apply_transform(stage, group, transform)
