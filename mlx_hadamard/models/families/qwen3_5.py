"""Qwen3.5, with or without experts: gated delta nets, and every few layers gated attention."""

from dataclasses import replace

from ...kernels import DeltaRule, Routing
from ...program import ops
from ...program.ops import NONE, STREAM
from ..builder import LayerBuilder
from ..family import Family, Sublayer, assume
from .llama import GLU, QKV

_DELTA_NET = Sublayer(
    QKV.norm, "linear_attn", ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"), "out_proj"
)
_SHARED = replace(GLU, module="mlp.shared_expert")


def _delta_net(build: LayerBuilder) -> int:
    assume(build.activation.function == "silu", "a delta net's activation is SiLU")
    net, norm = build.layer.linear_attn, build.norm(_DELTA_NET.norm)
    inputs = [net[name] for name in _DELTA_NET.inputs]
    # The last two have too few rows for some codecs.
    groups = [inputs] if build.stacked(inputs) else [inputs[:2], inputs[2:3], inputs[3:]]
    projected = [build.linear(STREAM, group, norm) for group in groups]
    rule = DeltaRule(
        key_heads=net.num_k_heads,
        key_size=net.head_k_dim,
        taps=net.conv1d.weight,
        log_rates=net.A_log,
        step_biases=net.dt_bias,
        norm=build.norm("linear_attn.norm"),
    )
    return build.linear(build.emit(ops.Recur(rule), *projected), [net.out_proj], residual=STREAM)


def _mixture(build: LayerBuilder, h: int) -> None:
    mlp, norm = build.layer.mlp, build.norm(GLU.norm)
    routing = Routing(mlp.top_k, among_all=not mlp.norm_topk_prob)
    chosen = build.experts(h, "mlp.switch_mlp", norm, build.linear(h, [mlp.gate], norm), routing)
    shared = build.mlp(h, _SHARED, NONE), build.linear(h, [mlp.shared_expert_gate], norm)
    build.emit(ops.Combine(), *chosen, h, *shared)


def _wire(build: LayerBuilder) -> None:
    if build.layer.is_linear:
        h = _delta_net(build)
    else:
        attention = build.layer.self_attn
        h = build.attention(scale=attention.scale, rope=attention.rope, normed=True)
    if GLU.found_in(build.layer):
        build.mlp(h, GLU, residual=h)
    else:
        _mixture(build, h)


QWEN3_5 = Family(
    attention=QKV,
    mlp=GLU,
    head_counts=lambda own: (own.num_attention_heads, own.num_key_value_heads, own.head_dim),
    wire=_wire,
    plain=False,
    values="gated",
)
