"""gpt-oss. Its attention has sinks. Its experts clamp `up` and add 1 to it, so are not `gated`."""

from dataclasses import replace

import mlx.nn as nn

from ... import compat
from ...kernels import Clamped, Routing
from ...program import ops
from ..builder import LayerBuilder
from ..family import Family
from .llama import GLU, QKV


def _wire(build: LayerBuilder) -> None:
    attention, mlp, norm = build.layer.self_attn, build.layer.mlp, build.norm(GLU.norm)
    h = build.attention(scale=attention.sm_scale, rope=attention.rope, sinks=attention.sinks)
    logits, routing = build.linear(h, [mlp.router], norm), Routing(mlp.num_experts_per_tok, False)
    clamped = Clamped(*compat.slope_and_limit(mlp.experts.activation))
    build.emit(ops.Combine(), *build.experts(h, "mlp.experts", norm, logits, routing, clamped), h)


def _window(body: nn.Module, index: int) -> int | None:
    return None if body.layer_types[index] == "full_attention" else body.window_size


GPT_OSS = Family(
    attention=QKV,
    mlp=replace(GLU, module="mlp.experts", gated=False),
    head_counts=lambda own: (own.num_attention_heads, own.num_key_value_heads, own.head_dim),
    wire=_wire,
    window=_window,
    plain=False,
)
