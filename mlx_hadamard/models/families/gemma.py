"""Gemma 2 and 3: a norm after each sublayer too, and a scaled embedding."""

from dataclasses import replace

import mlx.nn as nn

from ...model_file.corrections.heads import StatedHead
from ...program.ops import Embedding
from ..builder import LayerBuilder
from ..family import Family
from .llama import GLU, LLAMA, QKV

ATTENTION = replace(QKV, post_norm="post_attention_layernorm")
MLP = replace(GLU, norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm")


def _wire_gemma2(build: LayerBuilder) -> None:
    own = build.layer.self_attn
    h = build.attention(scale=own.scale, rope=own.rope, softcap=own.attn_logit_softcapping or 0.0)
    build.mlp(h, MLP, h, build.norm("post_feedforward_layernorm"))


def _wire_gemma3(build: LayerBuilder) -> None:
    own = build.layer.self_attn
    h = build.attention(scale=own.scale, rope=own.rope, normed=True)
    build.mlp(h, MLP, h, build.norm("post_feedforward_layernorm"))


def _gemma3_window(body: nn.Module, index: int) -> int | None:
    return body.window_size if (index + 1) % body.sliding_window_pattern else None


GEMMA2 = Family(
    attention=ATTENTION,
    mlp=MLP,
    head_counts=LLAMA.head_counts,
    wire=_wire_gemma2,
    embedding=lambda body: Embedding(table=body.embed_tokens, scale=body.args.hidden_size**0.5),
    softcap=lambda model: model.final_logit_softcapping,
    activation="gelu_pytorch_tanh",
    activation_key="hidden_activation",
    unit_offset_norms=True,
)
GEMMA3 = replace(
    GEMMA2,
    wire=_wire_gemma3,
    window=_gemma3_window,
    softcap=lambda model: model.cap if isinstance(model, StatedHead) else None,
)
