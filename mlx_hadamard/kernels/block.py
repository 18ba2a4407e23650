"""A decoder block as a sequence of operations.

Decoding is bound by the cost of calls, not by arithmetic, so a back end may take over a whole
`decode` step: the CPU makes it one C call, and a GPU two compiled graphs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
from mlx_lm.models.base import scaled_dot_product_attention

from .dispatch import tuned
from .operands import Heads, Mask, Matrix, Norm, Operand, Prologue, Rotation
from .operations import attention, linear, split_heads, transform

# Takes an input, and a residual to add to the output.
Step = Callable[[mx.array, mx.array | None], mx.array]


@dataclass(frozen=True)
class Projection:
    """A `Step` of one operation: the prologue, the transform, a matmul and the residual."""

    before: Prologue
    rotation: Rotation | None
    matrix: Matrix

    def __call__(self, x: mx.array, residual: mx.array | None) -> mx.array:
        return linear(x, self.matrix, self.before, self.rotation, residual)


def _add(x: mx.array, step: Step, y: mx.array, post_norm: Norm | None) -> mx.array:
    """`x + post_norm(step(y))`."""
    if post_norm is None:
        return step(y, x)
    total = x + transform(step(y, None), post_norm)
    if total.dtype == mx.float16:  # Gemma's residual stream overflows, and mlx-lm saturates it
        total = mx.clip(total, mx.finfo(mx.float16).min, mx.finfo(mx.float16).max)
    return total


@dataclass(frozen=True, eq=False)
class Block(Operand):
    qkv: Step
    heads: Heads
    scale: float
    softcap: float
    attention_out: Step
    attention_post_norm: Norm | None
    parallel: bool  # the MLP reads the block's input, not the attention's result
    mlp_in: Step
    mlp_out: Step | None  # None if `mlp_in` is the whole of a mixture of experts
    mlp_post_norm: Norm | None

    @cached_property
    def projections(self) -> tuple[Projection, ...] | None:
        """The four steps, if each is a `Projection`."""
        steps = self.qkv, self.attention_out, self.mlp_in, self.mlp_out
        found = tuple(step for step in steps if isinstance(step, Projection))
        return found if len(found) == len(steps) else None

    def before_cache(self, x: mx.array, offset: int | mx.array) -> tuple[mx.array, ...]:
        return split_heads(self.qkv(x, None), self.heads, offset)

    def attend(self, q: mx.array, k: mx.array, v: mx.array, mask: Mask, cache: Any) -> mx.array:
        if hasattr(cache, "update_and_attend"):
            return cache.update_and_attend(q, k, v, self.scale, mask, self.softcap)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        if isinstance(k, mx.array):
            return attention(q, k, v, self.scale, mask, self.softcap)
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

    def forward(self, x: mx.array, mask: Mask, cache: Any) -> mx.array:
        q, k, v = self.before_cache(x, 0 if cache is None else cache.offset)
        return self.after_cache(x, self.attend(q, k, v, mask, cache))

    def __call__(self, x: mx.array, mask: Mask, cache: Any) -> mx.array:
        if cache is not None and x.shape[1] == 1 and self.projections:
            return decode(self, x, mask, cache)
        return self.forward(x, mask, cache)


@tuned
def decode(block: Block, x: mx.array, mask: Mask, cache: Any) -> mx.array:
    """One new token for each sequence, through a block made of projections."""
    return block.forward(x, mask, cache)
