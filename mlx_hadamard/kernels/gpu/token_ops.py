"""The small CUDA kernels of a decoding step, for mixtures of experts and delta nets.

Each function gives launches that have passed their self-check, or None.
"""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from .. import token_ops as references
from ..operands import MOST_STEP_TOKENS, Activation, Clamped, DeltaRule, Routing
from ..selfcheck import Results, noise
from .checked import Launches, checked
from .jit import MEGAKERNEL_THREADS as THREADS
from .jit import Launch, is_cuda
from .launches import FUNCTIONS, Constants, ceil_div

_MOST_VALUES = 1 << 21  # MLX's own operations take more, as in prefill


def _against(reference: Callable[..., Any], launch: Callable[..., Any], *arguments: Any) -> Any:
    """`launch(*arguments)`, if on noise in place of the arrays it equals `reference`."""

    def trial() -> tuple[Launch | None, Results]:
        small = [
            noise(x.shape, x.dtype, seed) if isinstance(x, mx.array) else x
            for seed, x in enumerate(arguments)
        ]
        wanted = reference(*(x.astype(mx.float32) if isinstance(x, mx.array) else x for x in small))
        return launch(*small), [wanted] if isinstance(wanted, mx.array) else wanted

    return checked(launch(*arguments), trial) if is_cuda() else None


def _route(logits: mx.array, routing: Routing) -> Launch | None:
    *tokens, experts = logits.shape
    if experts > THREADS or math.prod(logits.shape[1:-1]) > MOST_STEP_TOKENS:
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
    constants |= {"HEAD": head, "CLAMPED": isinstance(function, Clamped)}
    constants["ACTIVATION"] = (
        FUNCTIONS[function.function] if isinstance(function, Activation) else 0
    )
    if isinstance(function, Clamped):
        constants |= {"SLOPE": float(function.slope), "LIMIT": float(function.limit)}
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
    if up.size > _MOST_VALUES:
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
    if results.size > _MOST_VALUES:
        return None
    arrays = results, weights, residual, shared, shared_gate
    return _against(references.combine, _combine, *arrays)


def _delta_rule(
    rule: DeltaRule, recent: mx.array, state: mx.array, *projected: mx.array
) -> Launch | None:
    batch, heads, value_size, key_size = state.shape
    if key_size % 32 or value_size % (THREADS // 32) or 2 * key_size + value_size > THREADS:
        return None
    if (length := projected[0].shape[1]) > MOST_STEP_TOKENS:
        return None
    if length > 1 and (value_size % 32 or THREADS % value_size):
        return None  # a warp would write for two tokens
    whole, (updates, steps) = projected[0], projected[1:] or projected * 2
    width = updates.shape[-1]
    constants: Constants = {
        "THREADS": THREADS,
        "LENGTH": length,
        "KEY_HEADS": rule.key_heads,
        "KEY_SIZE": key_size,
        "VALUE_HEADS": heads,
        "VALUE_SIZE": value_size,
        "TAPS": rule.taps.shape[1],
        "EPS": float(rule.norm.eps),
        "PROJECTED": whole.shape[-1],
        "GATES": width,
        "UPDATES_AT": max(width - 2 * heads, 0),
    }
    inputs = {"projected": whole, "updates": updates, "steps": steps, "recent": recent}
    inputs |= {"state": state, "taps": rule.taps, "gain": rule.norm.gain}
    return Launch(
        "delta_rule.cu",
        constants,
        inputs | {"log_rates": rule.log_rates, "step_biases": rule.step_biases},
        {
            "y": (batch, length, heads * value_size),
            "new_recent": recent.shape,
            "new_state": state.shape,
        },
        dtype=whole.dtype,
        groups=batch * heads,
        other_dtypes={"new_state": mx.float32},
        shared_bytes=8 * length * (key_size + value_size),
    )


def delta_rule(
    rule: DeltaRule, recent: mx.array, state: mx.array, *projected: mx.array
) -> Launches | None:
    return _against(references.delta_rule, _delta_rule, rule, recent, state, *projected)
