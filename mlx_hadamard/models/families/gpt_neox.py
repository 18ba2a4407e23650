"""GPT-NeoX and Pythia, whose MLP may read the layer's input."""

from ...program.ops import STREAM, Embedding
from ..builder import LayerBuilder
from ..family import Family, Sublayer


def _wire(build: LayerBuilder) -> None:
    layer = build.layer
    h = build.attention(scale=layer.attention.scale, rope=layer.attention.rope)
    build.mlp(STREAM if layer.use_parallel_residual else h, build.family.mlp, residual=h)


GPT_NEOX = Family(
    attention=Sublayer("input_layernorm", "attention", ("query_key_value",), "dense"),
    mlp=Sublayer("post_attention_layernorm", "mlp", ("dense_h_to_4h",), "dense_4h_to_h"),
    head_counts=lambda own: (own.num_attention_heads, own.num_attention_heads, own.head_dim),
    wire=_wire,
    embedding=lambda body: Embedding(table=body.embed_in),
    activation="gelu",
    interleaved_heads=True,
    layers="h",
    final_norm="final_layer_norm",
    head="embed_out",
)
