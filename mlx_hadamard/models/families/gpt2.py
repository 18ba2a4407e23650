"""GPT-2, whose positions are an embedding."""

from ...program.ops import Embedding
from ..builder import LayerBuilder
from ..family import Family, Sublayer


def _wire(build: LayerBuilder) -> None:
    h = build.attention(scale=build.layer.attn.scale, rope=None)
    build.mlp(h, build.family.mlp, residual=h)


GPT2 = Family(
    attention=Sublayer("ln_1", "attn", ("c_attn",), "c_proj"),
    mlp=Sublayer("ln_2", "mlp", ("c_fc",), "c_proj"),
    head_counts=lambda attention: (attention.n_head, attention.n_head, attention.head_dim),
    wire=_wire,
    embedding=lambda body: Embedding(table=body.wte, positions=body.wpe),
    activation="gelu_new",
    activation_key="activation_function",
    layers="h",
    final_norm="ln_f",
)
