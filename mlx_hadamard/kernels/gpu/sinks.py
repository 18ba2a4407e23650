"""Attention with sinks, as in gpt-oss, in operations that Metal can differentiate."""

import contextlib
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from ..operands import Mask


def attention_with_sinks(
    q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask, sinks: mx.array
) -> mx.array:
    """A head's sink is one more score in each softmax, whose value is zero."""
    k, v = (mx.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = (q * scale) @ k.swapaxes(-1, -2)
    if isinstance(mask, str):
        length, total = scores.shape[-2:]
        mask = mx.tri(length, total, total - length, dtype=mx.bool_)
    if mask is not None:
        floor = mx.finfo(scores.dtype).min
        scores = mx.where(mask, scores, floor) if mask.dtype == mx.bool_ else scores + mask
    extra = mx.broadcast_to(sinks[:, None, None].astype(scores.dtype), (*scores.shape[:-1], 1))
    return mx.softmax(mx.concatenate([scores, extra], -1), axis=-1, precise=True)[..., :-1] @ v


@contextlib.contextmanager
def differentiable_sinks() -> Iterator[None]:
    """mlx-lm's architectures call MLX's fused attention by its name, so that is what is swapped."""
    fused = mx.fast.scaled_dot_product_attention

    def attention(q: mx.array, k: mx.array, v: mx.array, **settings: Any) -> mx.array:
        if (sinks := settings.get("sinks")) is None:
            return fused(q, k, v, **settings)
        return attention_with_sinks(q, k, v, settings["scale"], settings.get("mask"), sinks)

    mx.fast.scaled_dot_product_attention = attention
    try:
        yield
    finally:
        mx.fast.scaled_dot_product_attention = fused
