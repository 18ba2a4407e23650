"""The fast path: one decoder block, for every family that has a description.

It replaces only a block's forward pass. The modules and their parameter names stay mlx-lm's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import scaled_dot_product_attention

from .. import kernels
from ..kernels import Activation, Heads, Mask, Norm, Operand, Prologue
from ..portable import extend
from .config import text_config
from .families import Family, family_of
from .heads import head_counts, heads_of, norm_of
from .projection import Projection, Separate, merge

_ACTIVATIONS: dict[str, Any] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class _Layout:
    family: Family
    activation: Activation
    heads: tuple[int, int, int]  # queries, keys, size


def _add(x: mx.array, project: Projection, y: mx.array, post_norm: Norm | None) -> mx.array:
    """`x + post_norm(project(y))`."""
    if post_norm is None:
        return project(y, x)
    total = x + kernels.transform(project(y), post_norm)
    if total.dtype == mx.float16:  # Gemma's residual stream overflows, and mlx-lm saturates it
        total = mx.clip(total, mx.finfo(mx.float16).min, mx.finfo(mx.float16).max)
    return total


@dataclass(frozen=True, eq=False)
class _Plan(Operand):
    """A block's operands, and the two stretches of work on either side of the cache."""

    qkv: Projection
    heads: Heads
    scale: float
    softcap: float
    attention_out: Projection
    attention_post_norm: Norm | None
    parallel: bool
    mlp_in: Projection
    mlp_out: Projection | None  # None if `mlp_in` is the whole of a mixture of experts
    mlp_post_norm: Norm | None

    def before_cache(self, x: mx.array, offset: int | mx.array) -> tuple[mx.array, ...]:
        return kernels.split_heads(self.qkv(x), self.heads, offset)

    def attend(self, q: mx.array, k: mx.array, v: mx.array, mask: Mask, cache: Any) -> mx.array:
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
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
        return _add(h, self.mlp_out, self.mlp_in(mlp_input), self.mlp_post_norm)


def _plan(
    block: nn.Module, layout: _Layout, project: Callable[[Prologue, list[nn.Module]], Projection]
) -> _Plan:
    family = layout.family
    first, second = family.attention, family.mlp
    attention, mlp = block[first.module], block[second.module]

    def norm(name: str | None) -> Norm | None:
        return norm_of(block[name], family) if name else None

    mlp_in: Projection = Separate(norm(second.norm), [mlp])
    mlp_out = None
    if second.found_in(block):
        mlp_in = project(norm(second.norm), [mlp[name] for name in second.inputs])
        mlp_out = project(layout.activation, [mlp[second.output]])
    return _Plan(
        qkv=project(norm(first.norm), [attention[name] for name in first.inputs]),
        heads=heads_of(attention, family, *layout.heads),
        scale=attention.scale,
        softcap=getattr(attention, "attn_logit_softcapping", None) or 0.0,
        attention_out=project(None, [attention[first.output]]),
        attention_post_norm=norm(first.post_norm),
        parallel=getattr(block, "use_parallel_residual", False),
        mlp_in=mlp_in,
        mlp_out=mlp_out,
        mlp_post_norm=norm(second.post_norm),
    )


class _Snapshot:
    """Tells whether any module or array of a block has been replaced, as LoRA and training do."""

    def __init__(self, block: nn.Module) -> None:
        self._top = list(block.items())  # holding the block itself would make a cycle
        below = (module for module in block.modules() if module is not block)
        self._below = [(module, key, value) for module in below for key, value in module.items()]

    def matches(self, block: nn.Module) -> bool:
        return all(block.get(key) is value for key, value in self._top) and all(
            module.get(key) is value for module, key, value in self._below
        )


class FastBlock(nn.Module):
    """Mixin for a described family's decoder block."""

    def __call__(self, x: mx.array, mask: Mask = None, cache: Any = None) -> mx.array:
        if self._merged is not None and not self._snapshot.matches(self):
            self._merged = self._snapshot = None
        plan = self._merged or _plan(self, self._layout, Separate)
        q, k, v = plan.before_cache(x, 0 if cache is None else cache.offset)
        return plan.after_cache(x, plan.attend(q, k, v, mask, cache))


def install_fast_path(model: nn.Module, config: dict[str, Any], merged: bool = True) -> None:
    """Speed up the blocks of `model`, if its family has a description.

    Merging reads the weights now. Without it they stay lazy, and each linear layer is still called.
    """
    family, settings = family_of(config), text_config(config)
    if family is None:
        return
    function = _ACTIVATIONS.get(settings.get(family.activation_key) or family.activation)
    if function is None:
        return
    queries = settings[family.heads_key]
    for block in model.layers:
        keys, size = head_counts(block[family.attention.module], family, queries)
        extend(block, FastBlock)
        block._layout = _Layout(family, Activation(function, family.gated), (queries, keys, size))
        block._merged = _plan(block, block._layout, merge) if merged else None
        block._snapshot = _Snapshot(block) if merged else None
