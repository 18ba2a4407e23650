"""Moves the transform of the attention's output into the value weights, where it costs nothing."""

from dataclasses import replace

import mlx.core as mx

from ...models.family import Family
from ...rotate.balance import Transform, seeded_signs
from ...rotate.hadamard import block_for
from ...rotate.rows import as_array
from ...rotate.values import fold_into_values, shared_by_key_head
from ..calibrate.layerwise import Stage
from ..recipe import Target
from .groups import Group, RotatedGroup, energies, input_scales, transformed


def folded_layers(family: Family | None) -> list[str]:
    """Within a decoder layer, the two between which `online` leaves the values rotated."""
    if family is None or not family.plain:
        return []
    attention = family.attention
    return [f"{attention.module}.{name}" for name in (attention.inputs[-1], attention.output)]


def value_output(stage: Stage, family: Family | None) -> str | None:
    """The attention's output layer, if the value heads can take over its transform."""
    folded = folded_layers(family)
    return f"{stage.path}.{folded[-1]}" if folded and stage.path else None


def fusable_output(stage: Stage, family: Family) -> str | None:
    """The same, if they can take over at least a part of it."""
    if not stage.path or not family.attention.found_in(stage.modules[stage.path]):
        return None
    attention = f"{stage.path}.{family.attention.module}"
    keys_are_values = getattr(stage.modules[attention], "use_k_eq_v", False)
    return None if keys_are_values else f"{attention}.{family.attention.output}"


def rotate_values(stage: Stage, group: Group, family: Family, target: Target) -> RotatedGroup:
    """`group` is the attention's output layer. The result also has new rows for the values."""
    attention = f"{stage.path}.{family.attention.module}"
    queries, keys, size = family.head_counts(stage.modules[attention])
    shared = (shared_by_key_head(energy, keys, size) for energy in energies(stage, group))
    signs, scales = seeded_signs(keys * size, target.seed, attention), input_scales(target, *shared)
    block = 1 if family.values == "gated" else block_for(size, 128)
    if family.values == "normed":  # only a rotation passes the norm, and all layers need the same
        signs, scales = seeded_signs(keys * size, target.seed, "values"), mx.ones_like(scales)
    per_key = Transform(signs, scales, block)
    names = (f"{attention}.{family.attention.inputs[-1]}.{name}" for name in ("weight", "bias"))
    values = {
        name: fold_into_values(
            as_array(stage.weights[name]), per_key, size, family.interleaved_heads
        )
        for name in names
        if name in stage.weights
    }

    def per_query(x: mx.array) -> mx.array:
        return mx.repeat(x.reshape(keys, size), queries // keys, axis=0).flatten()

    output = transformed(
        stage, group, Transform(per_query(signs), per_query(scales), per_key.block)
    )
    return replace(output, tensors=output.tensors | values)
