"""Seeded sources that mlx-lm alone misreads or refuses. Building them needs no PyTorch.

`checks/record_transformers.py` records what transformers computes for them, and the tests compare.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import mlx.core as mx
import numpy as np

from .. import seeded
from ..seeded import Config, Weights

TOKENS = np.random.default_rng(1).integers(4, 260, (1, 24))
RECORD = Path(__file__).parents[2] / "fixtures/transformers.json"


@dataclass(frozen=True)
class Source:
    """A family with other settings, whose tensors and config are then edited in place."""

    kind: str
    settings: Config = field(default_factory=dict)
    weights: Callable[[Weights], object] | None = None
    config: Callable[[Config], object] | None = None

    def write(self, folder: Path) -> Path:
        config = seeded.family_config(self.kind, **self.settings)
        seeded.write_model(folder, config)
        if self.weights:
            tensors = mx.load(str(folder / "model.safetensors"))
            mx.eval(tensors)
            self.weights(tensors)
            tensors = {name: mx.contiguous(x) for name, x in tensors.items()}
            mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "pt"})
        if self.config:
            self.config(config)
            (folder / "config.json").write_text(json.dumps(config))
        return folder


def _rope(rope_type: str, **keys: object) -> Config:
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0} | keys}


def long_rope(limit: int) -> Config:
    factors = dict(
        short_factor=[1 + 0.1 * i for i in range(16)], long_factor=[2.0 + i for i in range(16)]
    )
    return _rope("longrope", **factors) | {"original_max_position_embeddings": limit}


def _rename(pattern: str, new: str) -> Callable[[Weights], object]:
    return lambda w: w.update({re.sub(pattern, new, name): w.pop(name) for name in list(w)})


def _split_experts(weights: Weights) -> None:
    for name in [name for name in weights if name.endswith("experts.gate_up_proj")]:
        experts = name.rpartition(".")[0]
        stacks = *mx.split(weights.pop(name), 2, axis=1), weights.pop(f"{experts}.down_proj")
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            weights |= {f"{experts}.{i}.{part}_proj.weight": x for i, x in enumerate(stack)}


def _as_llama4_text(weights: Weights) -> None:
    _rename(r"^language_model\.", "")(weights)
    for experts in {
        name.rpartition(".")[0].rpartition(".")[0] for name in weights if ".experts." in name
    }:
        gate, up, down = (
            weights.pop(f"{experts}.{part}_proj.weight").swapaxes(1, 2)
            for part in ("gate", "up", "down")
        )
        weights[f"{experts}.gate_up_proj"] = mx.concatenate([gate, up], axis=2)
        weights[f"{experts}.down_proj"] = down


def _join_experts(weights: Weights) -> None:
    _rename(r"\.block_sparse_moe\.", ".mlp.")(weights)
    for experts in {
        name.partition(".experts.")[0] + ".experts" for name in weights if ".experts." in name
    }:
        parts = (
            ("w1", "w3", "w2")
            if f"{experts}.0.w1.weight" in weights
            else ("gate_proj", "up_proj", "down_proj")
        )
        gate, up, down = (
            mx.stack([weights.pop(f"{experts}.{i}.{part}.weight") for i in range(4)])
            for part in parts
        )
        weights[f"{experts}.gate_up_proj"] = mx.concatenate([gate, up], axis=1)
        weights[f"{experts}.down_proj"] = down


def _unpack_mxfp4(weights: Weights) -> None:
    for name in [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]:
        codes = weights.pop(f"{name}_blocks").flatten(-2).view(mx.uint32)
        dense = mx.dequantize(codes, weights.pop(f"{name}_scales"), mode="mxfp4")
        weights[name] = dense.astype(mx.float32).swapaxes(1, 2)


def _as_ernie(weights: Weights) -> None:
    _rename(r"mlp\.e_score", "mlp.moe_statics.e_score")(weights)
    for name in list(weights):
        if "e_score" in name:
            weights[name] = weights[name][None]
        elif ".switch_mlp." in name:
            experts = enumerate(weights.pop(name))
            weights |= {name.replace("switch_mlp", f"experts.{i}"): x for i, x in experts}


def _edit(suffix: str, change: Callable[[mx.array], mx.array]) -> Callable[[Weights], object]:
    return lambda w: w.update({k: change(x) for k, x in w.items() if k.endswith(suffix)})


def _unwrap(config: Config) -> None:
    config |= config.pop("text_config")


def _without(*keys: str) -> Callable[[Config], object]:
    return lambda config: [config.pop(key) for key in keys]


def _older_long_rope(config: Config) -> None:
    rope = dict(config.pop("rope_parameters"))
    config |= {
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": {"type": rope.pop("rope_type")} | rope,
    }


_YARN = dict(factor=4.0, original_max_position_embeddings=64)
_WINDOW, _UNTIED = dict(sliding_window=6), dict(tie_word_embeddings=False)
_QWEN_WINDOW = _WINDOW | dict(use_sliding_window=True, max_window_layers=1)
_SAY_TIED = dict(config=lambda config: config.update(tie_word_embeddings=True))
_FULL_FIRST = ["full_attention", "sliding_attention"]
_TURN_CONVOLUTIONS = _edit("conv1d.weight", lambda x: x.swapaxes(1, 2))
_GEMMA3N = seeded.COMMON | dict(
    model_type="gemma3n_text", num_hidden_layers=4, num_kv_shared_layers=2, head_dim=32,
    layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=8, laurel_rank=32,
    intermediate_size=[192] * 4, activation_sparsity_pattern=[0.95, 0.0, 0.0, 0.0],
    vocab_size_per_layer_input=260, hidden_size_per_layer_input=32, tie_word_embeddings=True,
    rope_parameters=None,
)  # fmt: skip

SOURCES = {
    "gemma2 window": Source("gemma2", _WINDOW),
    "mistral window": Source("mistral", _WINDOW),
    "ministral windows": Source(
        "mistral",
        _WINDOW | dict(layer_types=_FULL_FIRST),
        config=lambda c: c.update(model_type="ministral"),
    ),
    "ministral3 window": Source("ministral3", _WINDOW),
    "mixtral window and head size": Source("mixtral", _WINDOW | dict(head_dim=64)),
    "qwen2 window": Source("qwen2", _QWEN_WINDOW),
    "qwen2 window switched off": Source("qwen2", _WINDOW),
    "qwen3_moe window": Source("qwen3_moe", _QWEN_WINDOW),
    "gemma3 irregular layers": Source("gemma3_text", dict(layer_types=_FULL_FIRST)),
    "qwen3_5 irregular layers": Source(
        "qwen3_5", dict(layer_types=["full_attention", "linear_attention"])
    ),
    "phi3 longrope, short": Source("phi3", long_rope(64), config=_older_long_rope),
    "phi3 longrope, long": Source("phi3", long_rope(16) | _WINDOW),
    "qwen3_moe yarn": Source("qwen3_moe", _rope("yarn", **_YARN)),
    "llama yarn, optional keys": Source(
        "llama", _rope("yarn", **_YARN, truncate=False, attention_factor=1.4, beta_fast=4.0)
    ),
    "gpt_neox linear rope": Source(
        "gpt_neox", _rope("linear", factor=3.0, partial_rotary_factor=0.5)
    ),
    "llama relu": Source("llama", dict(hidden_act="relu")),
    "phi3 gelu": Source("phi3", dict(hidden_act="gelu")),
    "qwen3_5_moe gelu": Source("qwen3_5_moe", dict(hidden_act="gelu")),
    "gemma4 silu": Source("gemma4_text", dict(hidden_activation="silu")),
    "gemma2 without caps": Source(
        "gemma2", dict(attn_logit_softcapping=None, final_logit_softcapping=None)
    ),
    "gemma3 capped logits": Source("gemma3_text", dict(final_logit_softcapping=2.0)),
    "gpt2 scales and width": Source(
        "gpt2", dict(scale_attn_by_inverse_layer_idx=True, n_inner=192)
    ),
    "qwen3 biases": Source("qwen3", dict(attention_bias=True)),
    "mistral3": Source("mistral3"),
    "tied flag, own head": Source("qwen3", _UNTIED, **_SAY_TIED),
    "tied flag, own head in gemma2": Source("gemma2", _UNTIED, **_SAY_TIED),
    "tied flag, own head in gpt2": Source("gpt2", _UNTIED, **_SAY_TIED),
    "tied flag, own head in a wrapper": Source("mistral3", _UNTIED, **_SAY_TIED),
    "tied only outside": Source("mistral3", config=lambda c: c["text_config"].update(_UNTIED)),
    "tied, stored as the head": Source("llama", weights=_rename("model.embed_tokens", "lm_head")),
    "tied gpt_neox": Source("gpt_neox", weights=lambda w: w.pop("embed_out.weight"), **_SAY_TIED),
    "qwen3_5_moe single experts": Source("qwen3_5_moe", weights=_split_experts),
    "qwen3_moe joined experts": Source(
        "qwen3_moe",
        weights=_join_experts,
        config=lambda c: c.update(num_local_experts=c.pop("num_experts")),
    ),
    "mixtral joined experts": Source("mixtral", weights=_join_experts),
    "gpt_oss unpacked": Source(
        "gpt_oss", dict(swiglu_limit=0.5), _unpack_mxfp4, _without("quantization_config")
    ),
    "qwen3_5_text": Source("qwen3_5", weights=_rename(r"language_model\.", ""), config=_unwrap),
    "qwen2 defaults": Source(
        "qwen2", config=_without("rope_parameters", "rms_norm_eps", "tie_word_embeddings")
    ),
    "gemma2 defaults": Source(
        "gemma2", config=_without("query_pre_attn_scalar", "hidden_activation")
    ),
    "gemma3n shared keys": Source("gemma3n", dict(text_config=_GEMMA3N, tie_word_embeddings=True)),
    "ernie4_5_moe choice bias": Source(
        "ernie4_5_moe",
        dict(moe_num_experts=4, moe_k=2, moe_intermediate_size=64, moe_num_shared_experts=1),
        _as_ernie,
    ),
    "deepseek_v3 negative scores": Source(
        "deepseek_v3", dict(n_group=2), _edit("e_score_correction_bias", lambda x: x - 1)
    ),
    "mamba2 groups and epsilon": Source(
        "mamba2",
        dict(num_heads=8, head_dim=32, state_size=16, n_groups=2, layer_norm_epsilon=0.01),
        _TURN_CONVOLUTIONS,
    ),
    "falcon_h1 key multiplier": Source(
        "falcon_h1",
        dict(
            mamba_d_ssm=128, mamba_n_heads=4, mamba_d_head=32, mamba_d_state=16, key_multiplier=0.4
        ),
        _TURN_CONVOLUTIONS,
    ),
    "minicpm3 tied": Source(
        "minicpm3",
        dict(num_key_value_heads=4, q_lora_rank=64, kv_lora_rank=64, v_head_dim=32)
        | dict(
            qk_nope_head_dim=32, qk_rope_head_dim=16, dim_model_base=64, tie_word_embeddings=True
        ),
    ),
    "mixtral dynamic rope": Source("mixtral", _rope("dynamic", factor=4.0) | dict(head_dim=32)),
    "llama4 experts without the wrapper": Source(
        "llama4_text",
        dict(num_hidden_layers=4, head_dim=32, intermediate_size_mlp=192, num_local_experts=4)
        | dict(interleave_moe_layer_step=2, attention_chunk_size=16, floor_scale=8),
        _as_llama4_text,
    ),
}


# Three sequences, each long enough for steps of 1, 5 and 70 tokens.
LONG_TOKENS = np.random.default_rng(1).integers(4, 260, (3, 79))
PROGRAMS_RECORD = RECORD.with_name("programs.json")


def log_probabilities(logits: np.ndarray, tokens: np.ndarray = TOKENS) -> np.ndarray:
    """Of each next token, row after row, from logits of shape (rows, length, vocabulary)."""
    rows = np.asarray(logits, np.float64)[:, :-1]
    chosen = np.take_along_axis(rows, tokens[: len(rows), 1:, None], axis=-1)[..., 0]
    return (chosen - np.logaddexp.reduce(rows, axis=-1)).ravel()
