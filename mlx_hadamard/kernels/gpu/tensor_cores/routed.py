"""A step's mixture in two waves: the chosen experts' gates and ups, and then their weighted sum.

Each launch finds the route from the logits for itself, so nothing waits for that. Both functions
give launches that have passed their self-check, or None.
"""

import math
from dataclasses import replace

import mlx.core as mx

from ... import token_ops
from ...operands import Projection, Routing
from ...selfcheck import Results, noise
from ..checked import Launches, checked, chosen_in_float32, sample_of
from ..launches import Constants, Opened, prepare_for
from .product import Picking, prepared_product

_MOST_EXPERTS, _MOST_CHOSEN = 512, 16


def _picking(logits: mx.array, routing: Routing, weighted: bool) -> Picking:
    scales = {"expert_scales": routing.scales} if weighted and routing.scales is not None else {}
    constants: Constants = {"ROUTED": logits.shape[-1], "CHOSEN": routing.chosen}
    constants |= {"WEIGHTED": weighted, "AMONG_ALL": weighted and routing.among_all}
    shape = logits.shape[:-1] if weighted else (*logits.shape[:-1], routing.chosen)
    summed = routing.chosen if weighted else 1
    return Picking(shape, constants | {"SCALED": bool(scales)}, {"logits": logits} | scales, summed)


def _sample(
    logits: mx.array, routing: Routing, own: Projection
) -> tuple[mx.array, mx.array, Projection]:
    """Logits that favour the first few experts, the choices that they make, and those experts."""
    *tokens, experts = logits.shape
    few, index = min(routing.chosen + 1, experts), mx.arange(experts)
    turned = (index + mx.arange(math.prod(tokens)).reshape(*tokens, 1)) % few
    favouring = mx.where(index < few, turned / 4, -1 - mx.abs(noise(logits.shape)))
    indices = mx.argsort(-favouring, axis=-1)[..., : routing.chosen]
    return favouring.astype(logits.dtype), indices, replace(own, matrix=sample_of(own.matrix, few))


def spread_out(x: mx.array, logits: mx.array, routing: Routing, own: Projection) -> Launches | None:
    """`chosen_linear` with the experts that the `logits` choose."""

    def launches(x: mx.array, logits: mx.array, own: Projection) -> Launches | None:
        picking = _picking(logits, routing, False)
        return prepared_product(prepare_for(own, x), own.matrix, None, picking)

    def trial() -> tuple[Launches | None, Results]:
        small, (favouring, indices, top) = noise(x.shape, x.dtype), _sample(logits, routing, own)
        return launches(small, favouring, top), [chosen_in_float32(small, indices, top)]

    fits = logits.shape[-1] <= _MOST_EXPERTS and routing.chosen <= _MOST_CHOSEN
    return checked(launches(x, logits, own), trial) if fits and logits.dtype == x.dtype else None


def summed_up(
    gate: mx.array,
    opened: Opened,
    logits: mx.array,
    routing: Routing,
    down: Projection,
    *others: mx.array | None,
) -> Launches | None:
    """From the results of `spread_out` to that of `combine`, whose last arrays are the `others`."""

    def launches(
        gate: mx.array, opened: Opened, logits: mx.array, own: Projection, *others: mx.array | None
    ) -> Launches | None:
        picking, (residual, *shared) = _picking(logits, routing, True), others
        if named := [x for x in shared if x is not None]:
            picking.inputs.update(zip(("shared", "shared_gate"), named, strict=True))
            picking.constants["SHARED_EXPERT"] = True
        return prepared_product(prepare_for(own, gate, opened), own.matrix, residual, picking)

    def trial() -> tuple[Launches | None, Results]:
        favouring, indices, top = _sample(logits, routing, down)
        small, up = (noise(gate.shape, gate.dtype, seed) for seed in (0, 1))
        widths = top.matrix.shape[0], top.matrix.shape[0], 1
        extras = [
            None if x is None else noise((*x.shape[:-1], width), x.dtype, seed)
            for seed, (x, width) in enumerate(zip(others, widths, strict=False))
        ]
        inner = token_ops.gated(small.astype(mx.float32), up.astype(mx.float32), opened.function)
        weights = token_ops.weights_of(favouring.astype(mx.float32), indices, routing)
        wanted = token_ops.combine(chosen_in_float32(inner, indices, top), weights, *extras)
        return launches(small, opened._replace(up=up), favouring, top, *extras), [wanted]

    return checked(launches(gate, opened, logits, down, *others), trial)
