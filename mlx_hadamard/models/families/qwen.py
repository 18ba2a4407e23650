"""Qwen2, and Qwen3 with or without experts, which has norms on its queries and keys."""

from dataclasses import replace

import mlx.nn as nn

from ...kernels import Routing
from ..builder import LayerBuilder
from ..family import Family
from .llama import GLU, LLAMA, QKV


def _head_counts(attention: nn.Module) -> tuple[int, int, int]:
    """mlx-lm keeps the size of a head only in the scale."""
    return attention.n_heads, attention.n_kv_heads, round(attention.scale**-2)


def _wire_qwen3(build: LayerBuilder) -> None:
    attention, mlp = build.layer.self_attn, build.layer.mlp
    h = build.attention(scale=attention.scale, rope=attention.rope, normed=True)
    if GLU.found_in(build.layer):
        build.mlp(h, GLU, residual=h)
    else:
        build.mixture(h, Routing(mlp.top_k, among_all=not mlp.norm_topk_prob))


QWEN2 = Family(attention=QKV, mlp=GLU, head_counts=_head_counts, wire=LLAMA.wire)
QWEN3 = replace(QWEN2, wire=_wire_qwen3)
