"""The gated delta rule in chunks, by matmuls, wherever mlx-lm would loop over a prompt's tokens.

With a decay g, the rule is S_t = g_t S_{t-1} + u_t k_tᵀ, where u_t = β_t (v_t - g_t S_{t-1} k_t),
and y_t = S_t q_t. Within a chunk that starts from S, let γ_t be the product of the decays so far,
and Γ_ij = γ_i / γ_j. Then

    (I + A) U = β (V - γK Sᵀ),  where A_ij = β_i Γ_ij k_i·k_j for j < i
    Y = γQ Sᵀ + tril(Γ ∘ Q Kᵀ) U

So only the states between chunks exist, and only those are kept for a gradient.

From "Gated Delta Networks" (Yang et al., 2024).
"""

import mlx.core as mx
from mlx_lm.models import gated_delta

from .. import compat

# With a decay for each key channel, Γ has a third axis, which a short chunk keeps small.
_CHUNK, _CHUNK_BY_CHANNEL = 64, 8
_LEAST_DECAY = 1e-20


def _unit_lower_inverse(strict: mx.array) -> mx.array:
    """(I + `strict`)⁻¹, from diagonal blocks of twice the size each time.

    The shorter product (I - A)(I + A²)(I + A⁴)… cancels terms of 10¹⁷ where a token repeats.
    """
    size = strict.shape[-1]
    differing = mx.arange(size)[:, None] ^ mx.arange(size)  # its top bit is the block's size
    inverse = mx.eye(size) - strict * (differing == 1)
    for level in range(1, (size - 1).bit_length()):
        inverse = inverse - inverse @ (strict * (differing >> level == 1)) @ inverse
    return inverse


def _decays_between(logs: mx.array) -> mx.array:
    """(..., i, channels) to Γ, (..., i, j, channels), which is 0 for j > i.

    Each sum is taken by itself. A difference of two long sums would lose a weak decay.
    """
    index = mx.arange(logs.shape[-2])
    later = (index[:, None] - index)[..., None]
    return mx.exp(mx.cumsum(logs[..., None, :] * (later > 0), axis=-3)) * (later >= 0)


def _products(x: mx.array, k: mx.array, between: mx.array) -> mx.array:
    """Γ ∘ X Kᵀ."""
    if between.shape[-1] == 1:
        return between.squeeze(-1) * (x @ k.swapaxes(-1, -2))
    return ((between * k[..., None, :, :]) @ x[..., None]).squeeze(-1)


def chunked_delta_rule(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    g: mx.array,
    beta: mx.array,
    state: mx.array,
    mask: mx.array | None = None,
) -> tuple[mx.array, mx.array]:
    """As mlx-lm's `gated_delta_ops`. Tokens outside `mask`, (batch, length), leave the state alone.

    `q` and `k` are (batch, length, key heads, key size), `v` is (batch, length, heads, value size),
    `beta` is (batch, length, heads), and `g` is too, or has the key size as a fourth axis.
    `state` is (batch, heads, value size, key size).
    """
    (_, length, heads, _), dtype = v.shape, q.dtype
    if length == 1:
        return gated_delta.gated_delta_ops(q, k, v, g, beta, state, mask)
    size = min(_CHUNK if g.ndim == 3 else _CHUNK_BY_CHANNEL, length)
    logs = mx.log(mx.maximum(g.astype(mx.float32), _LEAST_DECAY)).reshape(*beta.shape, -1)
    beta = beta[..., None]
    if mask is not None:
        logs, beta = (mx.where(mask[..., None, None], x, 0) for x in (logs, beta))

    def in_chunks(x: mx.array) -> mx.array:
        """(chunks, batch, heads, size, channels). Padding neither decays nor writes."""
        x = mx.repeat(x, heads // x.shape[2], axis=2).astype(mx.float32)
        x = mx.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)])
        return mx.contiguous(mx.unflatten(x, 1, (-1, size)).transpose(1, 0, 3, 2, 4))

    q, k, v, logs, beta = map(in_chunks, (q, k, v, logs, beta))
    between, so_far = _decays_between(logs), mx.exp(mx.cumsum(logs, axis=-2))
    inverse = _unit_lower_inverse(
        mx.tril(mx.ones((size, size)), -1) * _products(beta * k, k, between)
    )
    by_chunk = (
        inverse @ (beta * v),
        inverse @ (beta * so_far * k),
        so_far * q,
        _products(q, k, between),
        between[..., -1, :, :] * k,
        so_far[..., -1:, :],
    )
    outputs = []
    # One split has one gradient. Each index would have its own, as large as the whole.
    for parts in zip(*(mx.split(x, len(x)) for x in by_chunk), strict=True):
        values, keys, queries, scores, written, decay = (x.squeeze(0) for x in parts)
        before = state.swapaxes(-1, -2)
        updates = values - keys @ before
        outputs.append(queries @ before + scores @ updates)
        state = state * decay + updates.swapaxes(-1, -2) @ written
    return mx.concatenate(outputs, axis=2)[:, :, :length].swapaxes(1, 2).astype(dtype), state


# mlx-lm's own gates, and its kernel on Metal, with the chunks in place of its loop.
gated_delta_update = compat.rebound(
    gated_delta.gated_delta_update, gated_delta_ops=chunked_delta_rule
)
