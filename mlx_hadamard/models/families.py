"""What each family's decoder block looks like. Names are those of mlx-lm's modules.

A family without a description still converts and runs. With one, it gets the fused fast path.
"""

from dataclasses import dataclass, replace
from typing import Any

import mlx.nn as nn


@dataclass(frozen=True)
class Sublayer:
    """`x + post_norm(output(f(inputs(norm(x)))))`. The linears are children of `module`."""

    norm: str
    module: str
    inputs: tuple[str, ...]
    output: str
    post_norm: str | None = None

    def found_in(self, block: nn.Module) -> bool:
        """False where a block has something else in this place, such as experts."""
        children = block.get(self.module, {})
        return all(name in children for name in (*self.inputs, self.output))


@dataclass(frozen=True)
class Family:
    attention: Sublayer
    mlp: Sublayer
    gated: bool = True
    activation: str = "silu"  # unless the config names one under `activation_key`
    activation_key: str = "hidden_act"
    heads_key: str = "num_attention_heads"
    interleaved_heads: bool = False
    unit_offset_norms: bool = False  # the gain is 1 + weight


LLAMA = Family(
    Sublayer("input_layernorm", "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj"),
    Sublayer("post_attention_layernorm", "mlp", ("gate_proj", "up_proj"), "down_proj"),
)
GEMMA = Family(
    replace(LLAMA.attention, post_norm="post_attention_layernorm"),
    replace(LLAMA.mlp, norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"),
    activation="gelu_pytorch_tanh",
    activation_key="hidden_activation",
    unit_offset_norms=True,
)

FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "qwen3_moe": LLAMA,
    "mixtral": replace(LLAMA, mlp=replace(LLAMA.mlp, module="block_sparse_moe")),
    "phi3": Family(
        replace(LLAMA.attention, inputs=("qkv_proj",)),
        replace(LLAMA.mlp, inputs=("gate_up_proj",)),
    ),
    "gemma2": GEMMA,
    "gemma3": GEMMA,
    "gemma3_text": GEMMA,
    "gpt2": Family(
        Sublayer("ln_1", "attn", ("c_attn",), "c_proj"),
        Sublayer("ln_2", "mlp", ("c_fc",), "c_proj"),
        gated=False,
        activation="gelu_new",
        activation_key="activation_function",
        heads_key="n_head",
    ),
    "gpt_neox": Family(
        Sublayer("input_layernorm", "attention", ("query_key_value",), "dense"),
        Sublayer("post_attention_layernorm", "mlp", ("dense_h_to_4h",), "dense_4h_to_h"),
        gated=False,
        activation="gelu",
        interleaved_heads=True,
    ),
}


def family_of(config: dict[str, Any]) -> Family | None:
    """The description for a config whose `model_type` is the architecture's own."""
    return None if config.get("model_file") else FAMILIES.get(config["model_type"])
