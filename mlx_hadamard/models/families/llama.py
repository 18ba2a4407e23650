"""Llama and Mistral, and the sublayers that most other families share with them."""

from ..builder import LayerBuilder
from ..family import Family, Sublayer

QKV = Sublayer("input_layernorm", "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj")
GLU = Sublayer("post_attention_layernorm", "mlp", ("gate_proj", "up_proj"), "down_proj", gated=True)


def _wire(build: LayerBuilder) -> None:
    attention = build.layer.self_attn
    h = build.attention(scale=attention.scale, rope=attention.rope)
    build.mlp(h, build.family.mlp, residual=h)


LLAMA = Family(
    attention=QKV,
    mlp=GLU,
    head_counts=lambda attention: (attention.n_heads, attention.n_kv_heads, attention.head_dim),
    wire=_wire,
    window=lambda body, index: body.sliding_window if body.layers[index].use_sliding else None,
)
