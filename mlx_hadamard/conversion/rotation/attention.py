"""Moves the transform of the attention's output into the value weights, where it costs nothing."""

from dataclasses import replace
from functools import partial

import mlx.core as mx

from ...models.family import Family
from ...quant.covariance import Covariance
from ...rotate.balance import Transform, seeded_signs
from ...rotate.hadamard import block_for
from ...rotate.rows import as_array
from ...rotate.values import fold_into_values, shared_by_key_head
from ..calibrate.layerwise import Stage
from ..recipe import Target
from ..wiring.folds import Values
from .groups import Group, RotatedGroup, energies, input_scales, transformed


def folded_layers(family: Family | None) -> list[str]:
    """Within a decoder layer, the two between which `online` leaves the values rotated."""
    if family is None or not family.plain:
        return []
    attention = family.attention
    return [f"{attention.module}.{name}" for name in (attention.inputs[-1], attention.output)]


def described_values(stage: Stage, family: Family | None) -> Values | None:
    """For `online`: the value heads, if they can take over all of the output layer's transform."""
    if family is None or not stage.path or not (names := folded_layers(family)):
        return None
    path, output = (f"{stage.path}.{name}" for name in names)
    _, keys, size = family.head_counts(stage.modules[path.rpartition(".")[0]])
    return Values(
        path=path, consumers=(output,), heads=keys, size=size, interleaved=family.interleaved_heads
    )


def rotate_values(stage: Stage, group: Group, fold: Values, target: Target) -> RotatedGroup:
    """`group` is the attention's output layer. The result also has new rows for the values."""
    keys, size, both = fold.heads, fold.size, energies(stage, group)
    queries, shared = len(both[0]) // size, (shared_by_key_head(x, keys, size) for x in both)
    signs = seeded_signs(keys * size, target.seed, fold.path.rpartition(".")[0])
    scales = input_scales(target, *shared) if fold.scalable else mx.ones(keys * size)
    per_key = Transform(signs, scales, block_for(size, 128) if fold.rotatable else 1)
    values = {
        name: fold_into_values(as_array(stage.weights[name]), per_key, size, fold.interleaved)
        for name in (f"{fold.path}.weight", f"{fold.path}.bias")
        if name in stage.weights  # or an earlier decoder layer has it, with the same transform
    }

    def per_query(x: mx.array) -> mx.array:
        return mx.repeat(x.reshape(keys, size), queries // keys, axis=0).flatten()

    def with_new_rows(found: Covariance) -> Covariance | None:
        back = replace(per_key, input_scales=1 / scales.astype(mx.float32))
        change = partial(fold_into_values, transform=back, size=size, interleaved=fold.interleaved)
        return None if found.height % size else found.through(change)

    output = transformed(
        stage, group, Transform(per_query(signs), per_query(scales), per_key.block)
    )
    return replace(output, tensors=output.tensors | values, rows={fold.path: with_new_rows})
