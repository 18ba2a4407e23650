"""A decoder layer as a sequence of kernel operations."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import scaled_dot_product_attention

from .. import kernels
from ..kernels import AttendingLayer, Attention, DeltaRule, Mask, Norm, PlainLayer, Visit
from .feed_forward import MLP, FeedForward, added
from .projection import Merged, Step


def _attended(
    attention: Attention, q: mx.array, k: Any, v: Any, mask: Mask, cache: Any
) -> mx.array:
    """Over what `cache` has given, which is packed if it is one of mlx-lm's quantized ones."""
    if isinstance(k, mx.array) and attention.sinks is None:
        return kernels.attention(q, k, v, attention.scale, mask, attention.softcap)
    if attention.softcap:
        raise ValueError("Attention with capped scores cannot read a quantized cache.")
    y = scaled_dot_product_attention(q, k, v, cache, attention.scale, mask, attention.sinks)
    return y.swapaxes(1, 2).flatten(-2)


@dataclass(frozen=True, eq=False, kw_only=True)
class Steps:
    """A layer with attention."""

    qkv: Step
    attention: Attention
    attention_out: Step
    attention_post_norm: Norm | None
    parallel: bool  # the MLP reads the layer's input, not the attention's result
    mlp: FeedForward

    def project(self, x: mx.array) -> mx.array:
        return self.qkv(x, None)

    def before_cache(self, x: mx.array, offset: int | mx.array) -> tuple[mx.array, ...]:
        qkv = self.project(x)
        return qkv, *kernels.split_heads(qkv, self.attention.heads, offset)

    def _attend(
        self, heads: Sequence[mx.array], mask: Mask, cache: Any, query_scale: mx.array | None
    ) -> mx.array:
        (q, k, v), attention = heads, self.attention
        q = q if query_scale is None else q * query_scale
        if hasattr(cache, "update_and_attend") and attention.sinks is None:
            return cache.update_and_attend(q, k, v, attention.scale, mask, attention.softcap)
        if cache is not None:
            k, v = kernels.update_and_fetch(cache, k, v)
        return _attended(attention, q, k, v, mask, cache)

    def attend(self, heads: Sequence[mx.array], visit: Visit) -> mx.array:
        if not (visit.lender or self.attention.lends):
            return self._attend(heads, visit.mask, visit.cache, visit.query_scale)
        if not visit.lender:
            offset = visit.cache.offset + 0  # a batch's cache changes its own array
            visit.seen = *kernels.update_and_fetch(visit.cache, *heads[1:]), offset
        owner = visit.lender or visit
        keys, values, _ = owner.seen
        return _attended(self.attention, heads[0], keys, values, visit.mask, owner.cache)

    def finish(
        self, x: mx.array, qkv: mx.array, attended: mx.array, layer_input: mx.array | None = None
    ) -> mx.array:
        if self.attention.heads.gated:
            attended = kernels.gated(qkv, attended, None, self.attention.heads.size)
        h = added(x, self.attention_out, attended, self.attention_post_norm)
        return self.mlp(x if self.parallel else h, h, layer_input)

    def decode(self, x: mx.array, visit: Visit) -> mx.array:
        qkv, *heads = self.before_cache(x, visit.offset)
        return self.finish(x, qkv, self.attend(heads, visit), visit.layer_input)

    def __call__(
        self, x: mx.array, mask: Mask, cache: Any, query_scale: mx.array | None = None
    ) -> mx.array:
        """For any number of tokens, in a plain family."""
        qkv, *heads = self.before_cache(x, 0 if cache is None else cache.offset)
        return self.finish(x, qkv, self._attend(heads, mask, cache, query_scale))

    def _plain(self) -> PlainLayer | None:
        attention, mlp = self.attention, self.mlp
        if not isinstance(mlp, MLP) or not attention.heads.usual or attention.sinks is not None:
            return None
        four = self.qkv, self.attention_out, mlp.inward, mlp.outward
        if len(projections := tuple(x for x in four if isinstance(x, Merged))) < len(four):
            return None
        return PlainLayer(
            projections=projections,
            attention_post_norm=self.attention_post_norm,
            mlp_post_norm=mlp.post_norm,
            parallel=self.parallel,
        )

    def operand(self) -> AttendingLayer:
        return AttendingLayer(attention=self.attention, steps=self, plain=self._plain())


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaSteps:
    """One token through a layer with a gated delta net."""

    inward: tuple[Step, ...]
    rule: DeltaRule
    outward: Step
    mlp: FeedForward

    def recur(self, x: mx.array, recent: mx.array, state: mx.array) -> tuple[mx.array, ...]:
        projected = (step(x, None) for step in self.inward)
        y, *cached = kernels.delta_rule(self.rule, recent, state, *projected)
        h = self.outward(y, x)
        return self.mlp(h, h, None), *cached

    def operand(self) -> kernels.RecurrentLayer:
        return kernels.RecurrentLayer(self.recur)
