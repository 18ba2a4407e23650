"""In plain MLX, what a model does to each token around its matmuls."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from ..model_file.layers import with_hot_rows, with_mean_product
from . import reference
from .delta_rule import gated_delta_update
from .operands import Activation, Clamped, DeltaRule, Routing, Table
from .reference import FUNCTIONS
from .tracing import shapeless, transforming


def embed(
    tokens: mx.array,
    table: Table,
    dtype: mx.Dtype,
    look_up: Callable[..., mx.array] = reference.look_up,
    transform: Callable[..., mx.array] = reference.transform,
) -> mx.array:
    """The rows of `tokens`, as they were before they were centred, rotated and packed."""
    rows = look_up(table.matrix, tokens, dtype if table.rotation is None else mx.float32)
    if table.hot:
        hot_rows, lost = table.hot
        rows = with_hot_rows(rows, tokens, hot_rows, partial(look_up, lost, dtype=rows.dtype))
    rows = rows if table.rotation is None else transform(rows, None, table.rotation, True)
    return (rows if table.mean is None else rows + table.mean).astype(dtype)


def unembed(
    x: mx.array, table: Table, linear: Callable[..., mx.array] = reference.linear
) -> mx.array:
    """The products of `x` with all of those rows."""
    y = linear(x, table.matrix, None, table.rotation)
    if table.hot:
        y = y.at[..., table.hot[0]].add(linear(x, table.hot[1], None, table.rotation))
    return with_mean_product(table.mean, x, y)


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


@shapeless
def _clamped(gate: mx.array, up: mx.array, slope: float, limit: float) -> mx.array:
    gate, up = mx.minimum(gate, limit), mx.clip(up, -limit, limit)
    return gate * mx.sigmoid(slope * gate) * (up + 1)


@shapeless
def _gated(gate: mx.array, up: mx.array, function: str) -> mx.array:
    return (FUNCTIONS[function] if function else mx.sigmoid)(gate) * up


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
        return _clamped(gate, up, function.slope, function.limit)
    return _gated(gate, up, function.function if function else "")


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


@shapeless
def _gated_precisely(gate: mx.array, y: mx.array) -> mx.array:
    return (nn.silu(gate.astype(mx.float32)) * y).astype(gate.dtype)


def delta_rule(
    rule: DeltaRule,
    recent: mx.array,
    state: mx.array,
    *projected: mx.array,
    mask: mx.array | None = None,
    lengths: mx.array | None = None,
) -> tuple[mx.array, mx.array, mx.array]:
    """Tokens through a gated delta net (Yang et al., 2024), and the two arrays of its cache.

    `projected` holds q, k, v and the output's gate. The logits of each head's update and its step
    follow there, or as two more arrays. `recent` are the latest few q, k and v. Tokens
    outside `mask` are padding, and each row ends after its `lengths`.
    """
    (_, heads, value_size, key_size), channels = state.shape, recent.shape[2]
    bounds = [channels + heads * n for n in (0, value_size, value_size + 1)]
    new, gate, *rest = mx.split(projected[0], bounds, axis=-1)
    updates, steps = projected[1:] or rest
    new = new if mask is None else mx.where(mask[..., None], new, 0)
    window = mx.concatenate([recent, new], axis=1)
    mixed = nn.silu(mx.conv1d(window, rule.taps, groups=channels))
    qk, v = mx.split(mixed, [2 * rule.key_heads * key_size], axis=-1)
    qk = mx.fast.rms_norm(mx.unflatten(qk, -1, (-1, key_size)), None, 1e-6 / key_size)
    q, k = mx.split(qk, 2, axis=-2)
    y, state = gated_delta_update(
        q / key_size,
        k / key_size**0.5,
        mx.unflatten(v, -1, (heads, -1)),
        *(steps, updates, rule.log_rates, rule.step_biases, state, mask),
        use_kernel=not transforming(),  # Metal's has no gradient
    )
    y = mx.fast.rms_norm(y, rule.norm.gain, rule.norm.eps).flatten(-2)
    y, (kept, count) = _gated_precisely(gate, y), (recent.shape[1], new.shape[1])
    if lengths is None:
        return y, mx.contiguous(window[:, count:]), state
    latest = mx.clip(lengths, 0, count)[:, None] + mx.arange(kept)
    return y, mx.take_along_axis(window, latest[..., None], axis=1), state


@shapeless
def capped(logits: mx.array, softcap: float) -> mx.array:
    return mx.tanh(logits / softcap) * softcap
