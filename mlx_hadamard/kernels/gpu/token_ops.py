"""The small CUDA kernels around a model's matmuls: gates, mixtures of experts, and a greedy choice.

Each function gives launches that have passed their self-check, or None.
"""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from .. import drawing
from .. import token_ops as references
from ..operands import Activation, Clamped, Routing
from ..selfcheck import Results, noise
from .checked import Launches, checked
from .jit import MEGAKERNEL_THREADS as THREADS
from .jit import Launch, is_cuda
from .launches import Constants, ceil_div, gating

_TRIED = 3  # sequences, and tokens of each
_MOST_VALUES = 2**31 - THREADS  # a grid's size is an int


def _against(reference: Callable[..., Any], launch: Callable[..., Any], *arguments: Any) -> Any:
    """`launch(*arguments)`, if on noise in place of the arrays it equals `reference`."""

    def trial() -> tuple[Launch | None, Results]:
        small = [
            noise((*(min(n, _TRIED) for n in x.shape[:2]), *x.shape[2:]), x.dtype, seed)
            if isinstance(x, mx.array)
            else x
            for seed, x in enumerate(arguments)
        ]
        wanted = reference(*(x.astype(mx.float32) if isinstance(x, mx.array) else x for x in small))
        return launch(*small), [wanted] if isinstance(wanted, mx.array) else wanted

    return checked(launch(*arguments), trial) if is_cuda() else None


def _route(logits: mx.array, routing: Routing) -> Launch | None:
    *tokens, experts = logits.shape
    if experts > THREADS or logits.ndim != 3 or logits.size * THREADS > _MOST_VALUES * experts:
        return None
    constants: Constants = {"THREADS": THREADS, "EXPERTS": experts, "CHOSEN": routing.chosen}
    constants |= {"AMONG_ALL": routing.among_all, "SCALED": routing.scales is not None}
    return Launch(
        "route.cu",
        constants,
        {"logits": logits} | ({} if routing.scales is None else {"expert_scales": routing.scales}),
        dict.fromkeys(("weights", "indices"), (*tokens, routing.chosen)),
        dtype=logits.dtype,
        groups=math.prod(tokens),
        other_dtypes={"indices": mx.uint32},
    )


def route(logits: mx.array, routing: Routing) -> Launches | None:
    def in_order(logits: mx.array, routing: Routing) -> Results:
        indices = mx.argsort(-logits, axis=-1)[..., : routing.chosen]
        return references.weights_of(logits, indices, routing), indices

    return _against(in_order, _route, logits, routing)


def _gated(
    gate: mx.array, up: mx.array, function: Activation | Clamped | None, head: int
) -> Launch:
    constants: Constants = {"THREADS": THREADS, "WIDTH": up.shape[-1], "GATE_WIDTH": gate.shape[-1]}
    constants |= {"HEAD": head} | gating(function)
    return Launch(
        "gate.cu",
        constants,
        {"gate": gate, "up": up},
        {"y": up.shape},
        dtype=up.dtype,
        groups=ceil_div(up.size, THREADS),
        scalars={"rows": math.prod(up.shape[:-1])},
    )


def gated(
    gate: mx.array, up: mx.array, function: Activation | Clamped | None, head: int = 0
) -> Launches | None:
    if up.size > _MOST_VALUES or up.ndim < 3:
        return None
    return _against(references.gated, _gated, gate, up, function, head)


def _combine(results: mx.array, weights: mx.array, *others: mx.array | None) -> Launch:
    *tokens, chosen, width = results.shape
    named = zip(("residual", "shared", "shared_gate"), others, strict=True)
    inputs = {"results": results, "weights": weights} | {k: x for k, x in named if x is not None}
    constants: Constants = {"THREADS": THREADS, "WIDTH": width, "CHOSEN": chosen}
    return Launch(
        "combine.cu",
        constants | {"RESIDUAL": "residual" in inputs, "SHARED_EXPERT": "shared" in inputs},
        inputs,
        {"y": (*tokens, width)},
        dtype=results.dtype,
        groups=ceil_div(math.prod(tokens) * width, THREADS),
        scalars={"tokens": math.prod(tokens)},
    )


def combine(
    results: mx.array,
    weights: mx.array,
    residual: mx.array | None,
    shared: mx.array | None = None,
    shared_gate: mx.array | None = None,
) -> Launches | None:
    if results.size > _MOST_VALUES or results.ndim != 4:
        return None
    arrays = results, weights, residual, shared, shared_gate
    return _against(references.combine, _combine, *arrays)


def _likeliest(logits: mx.array) -> Launch:
    return Launch(
        "likeliest.cu",
        {"THREADS": 1024},
        {"logits": logits},
        {"token": (1,), "top": ()},
        dtype=logits.dtype,
        groups=1,
        other_dtypes={"token": mx.uint32},
        scalars={"count": logits.size},
    )


def draw(logits: mx.array, how: drawing.Drawing, seed: int) -> Launches | None:
    """Only the likeliest token."""

    def trial() -> tuple[Launch, Results]:
        small = noise((40_003,), logits.dtype)
        return _likeliest(small), drawing.draw(small, how, seed)

    fits = is_cuda() and not how.temperature and logits.ndim == 1 and logits.size
    return checked(_likeliest(logits), trial) if fits else None
