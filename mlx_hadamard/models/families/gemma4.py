"""Gemma 4. Late layers may read earlier ones' keys, and each may have experts beside its MLP and
an embedding of its own."""

from dataclasses import replace

import mlx.nn as nn

from ...kernels import Norm, Routing
from ...program import ops
from ...program.ops import LAYER_INPUT, NONE
from ..builder import LayerBuilder
from .gemma import GEMMA2, MLP

_EXPERTS = replace(MLP, norm="pre_feedforward_layernorm_2", module="experts.switch_glu")


def _beside_experts(build: LayerBuilder, h: int, post_norm: Norm) -> int:
    """The MLP and the mixture each have a norm after them, and their sum has another."""
    dense = build.mlp(h, MLP, NONE, build.norm("post_feedforward_layernorm_1"))
    router = build.layer.router
    before = Norm(router.scale * router.config.hidden_size**-0.5, router.eps)
    routing = Routing(router.config.top_k_experts, False, router.per_expert_scale)
    logits = build.linear(h, [router.proj], before)
    chosen = build.experts(h, _EXPERTS.module, build.norm(_EXPERTS.norm), logits, routing)
    mixture = build.emit(ops.Combine(), *chosen, NONE)
    both = build.emit(ops.NormedSum(build.norm("post_feedforward_layernorm_2")), mixture, dense)
    return build.emit(ops.NormedSum(post_norm), both, h)


def _wire(build: LayerBuilder) -> None:
    layer, has_input = build.layer, bool(build.layer.hidden_size_per_layer_input)
    h = build.attention(scale=layer.self_attn.scale, rope=layer.self_attn.rope, normed=True)
    post_norm = build.norm("post_feedforward_layernorm")
    if not has_input:  # the layer's scalar goes with its last sum
        post_norm = replace(post_norm, sum_factor=layer.layer_scalar)
    h = (
        _beside_experts(build, h, post_norm)
        if layer.enable_moe
        else build.mlp(h, MLP, h, post_norm)
    )
    if has_input:
        gate = build.linear(h, [layer.per_layer_input_gate])
        opened = build.emit(ops.Gate(build.activation), gate, LAYER_INPUT)
        last = replace(build.norm("post_per_layer_input_norm"), sum_factor=layer.layer_scalar)
        build.write(opened, layer.per_layer_projection, None, last, h)


def _embedding(body: nn.Module) -> ops.Embedding:
    embedding = ops.Embedding(table=body.embed_tokens, scale=body.embed_scale)
    if not body.hidden_size_per_layer_input:
        return embedding
    own = ops.LayerInputs(
        table=body.embed_tokens_per_layer,
        projection=body.per_layer_model_projection,
        norm=body.per_layer_projection_norm,
    )
    return replace(embedding, layer_inputs=own)


def _window(body: nn.Module, index: int) -> int | None:
    return body.window_size if body.layers[index].layer_type == "sliding_attention" else None


def _kv_source(body: nn.Module, index: int) -> int | None:
    return None if body.previous_kvs[index] == index else body.previous_kvs[index]


GEMMA4 = replace(
    GEMMA2,
    wire=_wire,
    embedding=_embedding,
    window=_window,
    kv_source=_kv_source,
    plain=False,
    values="normed",
    unit_offset_norms=False,
)
