"""In plain MLX, what the layers of mixtures and hybrids do to one token, and the step itself."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.gated_delta import gated_delta_update

from .operands import Activation, AttendingLayer, Clamped, DeltaRule, Routing, Visit
from .reference import FUNCTIONS


def weights_of(logits: mx.array, indices: mx.array, routing: Routing) -> mx.array:
    if routing.among_all:
        weights = mx.take_along_axis(mx.softmax(logits, axis=-1, precise=True), indices, axis=-1)
    else:
        weights = mx.softmax(mx.take_along_axis(logits, indices, axis=-1), axis=-1, precise=True)
    return weights if routing.scales is None else weights * routing.scales[indices]


def route(logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
    """The weights of the experts with the highest logits, and those experts, in any order."""
    indices = mx.argpartition(logits, kth=-routing.chosen, axis=-1)[..., -routing.chosen :]
    return weights_of(logits, indices := mx.stop_gradient(indices), routing), indices


def gated(
    gate: mx.array, up: mx.array, function: Activation | Clamped | None, head: int = 0
) -> mx.array:
    """`function(gate) * up`, or with none `sigmoid(gate) * up`.

    With the size of a `head`, `gate` is the projection of gated `Heads`.
    """
    if head:
        pairs = mx.unflatten(gate[..., : 2 * up.shape[-1]], -1, (-1, 2 * head))
        gate = pairs[..., head:].flatten(-2)
    if isinstance(function, Clamped):
        gate, up = mx.minimum(gate, function.limit), mx.clip(up, -function.limit, function.limit)
        return gate * mx.sigmoid(function.slope * gate) * (up + 1)
    return (FUNCTIONS[function.function] if function else mx.sigmoid)(gate) * up


def combine(
    results: mx.array,
    weights: mx.array,
    residual: mx.array | None,
    shared: mx.array | None = None,
    shared_gate: mx.array | None = None,
) -> mx.array:
    """The weighted sum of the experts' `results`, plus a shared expert's and the residual."""
    y = (results * weights[..., None]).sum(axis=-2)
    if shared is not None and shared_gate is not None:
        y = y + mx.sigmoid(shared_gate) * shared
    return y if residual is None else y + residual


def delta_rule(
    rule: DeltaRule, recent: mx.array, state: mx.array, *projected: mx.array
) -> tuple[mx.array, mx.array, mx.array]:
    """One token through a gated delta net (Yang et al., 2024), and the two arrays of its cache.

    `projected` holds q, k, v and the output's gate. The logits of each head's update and its step
    follow there, or as two more arrays. `recent` are the latest few q, k and v.
    """
    (_, heads, value_size, key_size), channels = state.shape, recent.shape[2]
    bounds = [channels + heads * n for n in (0, value_size, value_size + 1)]
    new, gate, *rest = mx.split(projected[0], bounds, axis=-1)
    updates, steps = projected[1:] or rest
    window = mx.concatenate([recent, new], axis=1)
    mixed = nn.silu(mx.conv1d(window, rule.taps, groups=channels))
    qk, v = mx.split(mixed, [2 * rule.key_heads * key_size], axis=-1)
    qk = mx.fast.rms_norm(mx.unflatten(qk, -1, (-1, key_size)), None, 1e-6 / key_size)
    q, k = mx.split(qk, 2, axis=-2)
    y, state = gated_delta_update(
        q / key_size,
        k / key_size**0.5,
        mx.unflatten(v, -1, (heads, -1)),
        *(steps, updates, rule.log_rates, rule.step_biases, state),
    )
    y = mx.fast.rms_norm(y, rule.norm.gain, rule.norm.eps).flatten(-2)
    y = nn.silu(gate.astype(mx.float32)) * y
    return y.astype(gate.dtype), mx.contiguous(window[:, 1:]), state


def decode(visits: Sequence[Visit], x: mx.array) -> mx.array:
    """One new token for each sequence, through some decoder layers in turn.

    Decoding is bound by the cost of calls, not by arithmetic. So CUDA makes this one launch, the
    CPU one C call a layer, and Metal two compiled graphs a layer.
    """
    for visit in visits:
        layer, cache = visit.layer, visit.cache
        if isinstance(layer, AttendingLayer):
            x = layer.steps.decode(x, visit)
        else:
            x, cache[0], cache[1] = layer.recur(x, cache[0], cache[1])
    return x
