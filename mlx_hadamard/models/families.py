"""What each family's decoder layer looks like. Names are those of mlx-lm's modules.

A family without a description still converts and runs. With one, it gets the fast path, and
`--rotation fused` can fold more into its weights.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import mlx.nn as nn


def child(module: nn.Module, path: str) -> nn.Module | None:
    for name in path.split("."):
        if (module := module.get(name)) is None:
            return None
    return module


@dataclass(frozen=True)
class Sublayer:
    """`x + post_norm(output(f(inputs(norm(x)))))`. The linears are children of `module`.

    A router has no output. In a `gated` sublayer, f is `activation(gate) * up`, where `up` is the
    last input, or the second half of the only one. A decoder layer may lack inputs but the first.
    """

    norm: str
    module: str
    inputs: tuple[str, ...]
    output: str | None
    post_norm: str | None = None
    gated: bool = False

    def found_in(self, layer: nn.Module) -> bool:
        """False where a decoder layer has something else in this place, such as experts."""
        return child(layer, f"{self.module}.{self.inputs[0]}") is not None


@dataclass(frozen=True)
class Family:
    attention: Sublayer
    mlp: Sublayer
    others: tuple[Sublayer, ...] = ()  # what some layers have beside or instead of those two
    # A layer is those two and nothing else, and its attention is unchanged from v to the output.
    plain: bool = True
    # Between the value layer and the attention's output, if it is not `plain`: "gated" multiplies
    # each channel, and "normed" divides each head by its size, and may share it with later layers.
    values: Literal["untouched", "gated", "normed"] = "untouched"
    activation: str = "silu"  # unless the config names one under `activation_key`
    activation_key: str = "hidden_act"
    head_count: str = "n_heads"  # an attribute of the attention module
    interleaved_heads: bool = False
    unit_offset_norms: bool = False  # the gain is 1 + weight
    scaled_queries: bool = False  # the decoder layer also takes a factor for each position's query
    # The last parts of paths outside the decoder layers. A tied head is the first embedding.
    embeddings: tuple[str, ...] = ("embed_tokens",)
    final_norm: str = "norm"
    head: str = "lm_head"
    can_untie: bool = True  # False if stock mlx-lm always ties the head

    @property
    def has_post_norms(self) -> bool:
        return bool(self.attention.post_norm or self.mlp.post_norm)

    def sublayers(self, layer: nn.Module) -> list[Sublayer]:
        return [each for each in (self.attention, self.mlp, *self.others) if each.found_in(layer)]


_QKV = Sublayer("input_layernorm", "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj")
_GLU = Sublayer(
    "post_attention_layernorm", "mlp", ("gate_proj", "up_proj"), "down_proj", gated=True
)


def _experts(module: str, *routers: str) -> tuple[Sublayer, ...]:
    return replace(_GLU, module=f"{module}.switch_mlp"), Sublayer(_GLU.norm, module, routers, None)


LLAMA = Family(_QKV, _GLU)
GEMMA = Family(
    replace(_QKV, post_norm="post_attention_layernorm"),
    replace(_GLU, norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"),
    activation="gelu_pytorch_tanh",
    activation_key="hidden_activation",
    unit_offset_norms=True,
)
GEMMA4 = replace(
    GEMMA,
    others=(replace(GEMMA.mlp, norm="pre_feedforward_layernorm_2", module="experts.switch_glu"),),
    plain=False,
    values="normed",
    unit_offset_norms=False,
)
QWEN3_5 = Family(
    _QKV,
    _GLU,
    (
        Sublayer(
            "input_layernorm",
            "linear_attn",
            ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
            "out_proj",
        ),
        *_experts("mlp", "gate", "shared_expert_gate"),
        replace(_GLU, module="mlp.shared_expert"),
    ),
    plain=False,
    values="gated",
    head_count="num_attention_heads",
)
# Its experts clamp `up` and add 1 to it, so they are not `gated`, and its attention has sinks.
GPT_OSS = Family(
    _QKV,
    replace(_GLU, module="mlp.experts", gated=False),
    (Sublayer(_GLU.norm, "mlp", ("router",), None),),
    plain=False,
    head_count="num_attention_heads",
)
# The language model of a wrapper. For some, the config has a say.
_INSIDE = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3"}
_INSIDE |= {"qwen3_vl_moe": "qwen3_moe", "gemma4_unified": "gemma4"}

FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "ministral3": replace(LLAMA, scaled_queries=True),
    "mistral3": LLAMA,  # a wrapper: `family_of` looks at what it holds
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "qwen3_moe": Family(_QKV, _GLU, _experts("mlp", "gate")),
    "mixtral": Family(
        _QKV,
        replace(_GLU, module="block_sparse_moe"),
        _experts("block_sparse_moe", "gate"),
        head_count="num_heads",
    ),
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5,
    "prism_hadamard_qwen35": QWEN3_5,
    "phi3": Family(replace(_QKV, inputs=("qkv_proj",)), replace(_GLU, inputs=("gate_up_proj",))),
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gemma3_text": GEMMA,
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4,
    "gpt_oss": GPT_OSS,
    "gpt2": Family(
        Sublayer("ln_1", "attn", ("c_attn",), "c_proj"),
        Sublayer("ln_2", "mlp", ("c_fc",), "c_proj"),
        activation="gelu_new",
        activation_key="activation_function",
        head_count="n_head",
        embeddings=("wte", "wpe"),
        final_norm="ln_f",
        can_untie=False,
    ),
    "gpt_neox": Family(
        Sublayer("input_layernorm", "attention", ("query_key_value",), "dense"),
        Sublayer("post_attention_layernorm", "mlp", ("dense_h_to_4h",), "dense_4h_to_h"),
        activation="gelu",
        head_count="num_attention_heads",
        interleaved_heads=True,
        embeddings=("embed_in",),
        final_norm="final_layer_norm",
        head="embed_out",
    ),
}


def family_of(config: dict[str, Any]) -> Family | None:
    """The description for a config whose `model_type` is the architecture's own."""
    kind = config["model_type"]
    if kind in ("mistral3", "llava"):
        kind = config["text_config"].get("model_type", "mistral")
    return None if config.get("model_file") else FAMILIES.get(_INSIDE.get(kind, kind))
