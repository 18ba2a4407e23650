"""A step's mixture in two waves: the chosen experts' gates and ups, and then their weighted sum.

The first finds the route from the logits for itself, so nothing waits for that. Both functions
give launches that have passed their self-check, or None.
"""

import math
from dataclasses import replace

import mlx.core as mx

from ... import token_ops
from ...operands import Projection, Routing
from ...selfcheck import Results, noise
from ..checked import Launches, checked, chosen_in_float32, sample_of, some_experts
from ..launches import Constants, Opened, prepare_for
from .product import Picking, prepared_product

_MOST_EXPERTS, _MOST_CHOSEN = 512, 16


def spread_out(x: mx.array, logits: mx.array, routing: Routing, own: Projection) -> Launches | None:
    """`chosen_linear` with the experts that `logits` choose, and their indices and weights."""
    *tokens, experts = logits.shape

    def launches(x: mx.array, logits: mx.array, own: Projection) -> Launches | None:
        scales = {} if routing.scales is None else {"expert_scales": routing.scales}
        constants: Constants = {"ROUTED": experts, "CHOSEN": routing.chosen}
        constants |= {"AMONG_ALL": routing.among_all, "SCALED": bool(scales)}
        picking = Picking((*tokens, routing.chosen), constants, {"logits": logits} | scales)
        return prepared_product(prepare_for(own, x), own.matrix, None, picking)

    def trial() -> tuple[Launches | None, Results]:
        few, index = min(routing.chosen + 1, experts), mx.arange(experts)
        turned = (index + mx.arange(math.prod(tokens)).reshape(*tokens, 1)) % few
        favouring = mx.where(index < few, turned / 4, -1 - mx.abs(noise(logits.shape, x.dtype)))
        indices = mx.argsort(-favouring, axis=-1)[..., : routing.chosen]
        small, top = noise(x.shape, x.dtype), replace(own, matrix=sample_of(own.matrix, few))
        weights = token_ops.weights_of(favouring, indices, routing)
        wanted = chosen_in_float32(small, indices, top), indices, weights
        return launches(small, favouring.astype(x.dtype), top), wanted

    fits = experts <= _MOST_EXPERTS and routing.chosen <= _MOST_CHOSEN
    return checked(launches(x, logits, own), trial) if fits and logits.dtype == x.dtype else None


def summed_up(
    gates: Results, opened: Opened, down: Projection, *others: mx.array | None
) -> Launches | None:
    """From the results of `spread_out` to that of `combine`, whose last arrays are the `others`."""

    def launches(
        gates: Results, opened: Opened, own: Projection, *others: mx.array | None
    ) -> Launches | None:
        (gate, indices, weights), (residual, *shared) = gates, others
        inputs = {"experts": indices, "weights": weights}
        if named := [x for x in shared if x is not None]:
            inputs |= zip(("shared", "shared_gate"), named, strict=True)
        constants: Constants = {"WEIGHTED": True, "SHARED_EXPERT": bool(named)}
        picking = Picking(indices.shape[:-1], constants, inputs, indices.shape[-1])
        return prepared_product(prepare_for(own, gate, opened), own.matrix, residual, picking)

    def trial() -> tuple[Launches | None, Results]:
        shape, top = gates[0].shape, replace(down, matrix=sample_of(down.matrix))
        small, up = (noise(shape, gates[0].dtype, seed) for seed in (0, 1))
        indices, weights = some_experts(shape[:-1], top.matrix), noise(shape[:-1])
        widths = top.matrix.shape[0], top.matrix.shape[0], 1
        extras = [
            None if x is None else noise((*x.shape[:-1], width), x.dtype, seed)
            for seed, (x, width) in enumerate(zip(others, widths, strict=False))
        ]
        inner = token_ops.gated(small.astype(mx.float32), up.astype(mx.float32), opened.function)
        wanted = token_ops.combine(chosen_in_float32(inner, indices, top), weights, *extras)
        return launches((small, indices, weights), opened._replace(up=up), top, *extras), [wanted]

    return checked(launches(gates, opened, down, *others), trial)
