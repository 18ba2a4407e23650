"""A decoder layer as a sequence of kernel operations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import scaled_dot_product_attention

from .. import kernels
from ..kernels import DecoderLayer, Heads, Mask, Norm
from .projection import AfterMPSGraph, Merged, Step


def _add(x: mx.array, step: Step, y: mx.array, post_norm: Norm | None) -> mx.array:
    """`x + post_norm(step(y))`."""
    if post_norm is None:
        return step(y, x)
    total = x + kernels.transform(step(y, None), post_norm)
    if total.dtype == mx.float16:  # Gemma's residual stream overflows, and mlx-lm saturates it
        total = mx.clip(total, mx.finfo(mx.float16).min, mx.finfo(mx.float16).max)
    return total


@dataclass(frozen=True, eq=False, kw_only=True)
class Steps:
    qkv: Step
    heads: Heads
    scale: float
    softcap: float
    attention_out: Step
    attention_post_norm: Norm | None
    parallel: bool  # the MLP reads the layer's input, not the attention's result
    mlp_in: Step
    mlp_out: Step | None  # None if `mlp_in` is the whole of a mixture of experts
    mlp_post_norm: Norm | None

    def project(self, x: mx.array) -> mx.array:
        return self.qkv(x, None)

    def before_cache(self, x: mx.array, offset: int | mx.array) -> tuple[mx.array, ...]:
        return kernels.split_heads(self.project(x), self.heads, offset)

    def attend(self, q: mx.array, k: mx.array, v: mx.array, mask: Mask, cache: Any) -> mx.array:
        if hasattr(cache, "update_and_attend"):
            return cache.update_and_attend(q, k, v, self.scale, mask, self.softcap)
        if cache is not None:
            k, v = kernels.update_and_fetch(cache, k, v)
        if isinstance(k, mx.array):
            return kernels.attention(q, k, v, self.scale, mask, self.softcap)
        if self.softcap:
            raise ValueError("Attention with capped scores cannot read a quantized cache.")
        y = scaled_dot_product_attention(q, k, v, cache, self.scale, mask)
        return y.swapaxes(1, 2).flatten(-2)

    def after_cache(self, x: mx.array, attended: mx.array) -> mx.array:
        h = _add(x, self.attention_out, attended, self.attention_post_norm)
        mlp_input = x if self.parallel else h
        if self.mlp_out is None:
            return _add(h, self.mlp_in, mlp_input, self.mlp_post_norm)
        return _add(h, self.mlp_out, self.mlp_in(mlp_input, None), self.mlp_post_norm)

    def __call__(
        self, x: mx.array, mask: Mask, cache: Any, query_scale: mx.array | None = None
    ) -> mx.array:
        q, k, v = self.before_cache(x, 0 if cache is None else cache.offset)
        q = q if query_scale is None else q * query_scale
        return self.after_cache(x, self.attend(q, k, v, mask, cache))


Forward = Callable[[mx.array, Mask, Any], mx.array]


@dataclass(frozen=True)
class _Decoding:
    """Hands single tokens to the back end, which may run the whole layer at once."""

    layer: DecoderLayer

    def __call__(self, x: mx.array, mask: Mask, cache: Any) -> mx.array:
        if cache is not None and x.shape[1] == 1:
            return kernels.decode(self.layer, x, mask, cache)
        return self.layer.steps(x, mask, cache)


def fastest(steps: Steps) -> Forward:
    four = steps.qkv, steps.attention_out, steps.mlp_in, steps.mlp_out
    projections = tuple(step for step in four if isinstance(step, Merged))
    if any(isinstance(step, AfterMPSGraph) for step in four):
        return steps  # that waits for the GPU, so it cannot be compiled
    layer = DecoderLayer(
        projections=projections if len(projections) == len(four) else (),
        heads=steps.heads,
        scale=steps.scale,
        softcap=steps.softcap,
        attention_post_norm=steps.attention_post_norm,
        mlp_post_norm=steps.mlp_post_norm,
        parallel=steps.parallel,
        steps=steps,
    )
    return _Decoding(layer)
