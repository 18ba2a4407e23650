"""Mixtral."""

from dataclasses import replace

from ...kernels import Routing
from ..builder import LayerBuilder
from ..family import Family
from .llama import GLU, QKV


def _wire(build: LayerBuilder) -> None:
    attention, mixture = build.layer.self_attn, build.layer.block_sparse_moe
    h = build.attention(scale=attention.scale, rope=attention.rope)
    build.mixture(h, Routing(mixture.num_experts_per_tok, among_all=False))


MIXTRAL = Family(
    attention=QKV,
    mlp=replace(GLU, module="block_sparse_moe"),
    head_counts=lambda own: (own.num_heads, own.num_key_value_heads, own.head_dim),
    wire=_wire,
)
