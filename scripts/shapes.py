"""Seeded random models of real shapes, made on the device, for speed measurements."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_hadamard import kernels
from mlx_hadamard.checkpoint.building import build, empty_model
from mlx_hadamard.model_file.model import CONFIG_KEY, MODEL_TYPE
from mlx_hadamard.model_file.trellis import BAND, Run, TrellisLayout
from mlx_hadamard.models.families import family_of

Config = dict[str, Any]
Weights = dict[str, mx.array]

LLAMA_3_8B = dict(
    model_type="llama", hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
    num_attention_heads=32, num_key_value_heads=8, vocab_size=128256, rms_norm_eps=1e-5,
    rope_theta=500000.0, max_position_embeddings=8192, tie_word_embeddings=False,
)  # fmt: skip
GEMMA_3_4B = dict(
    model_type="gemma3_text", hidden_size=2560, intermediate_size=10240, num_hidden_layers=34,
    num_attention_heads=8, num_key_value_heads=4, head_dim=256, vocab_size=262208,
    sliding_window=1024, sliding_window_pattern=6, query_pre_attn_scalar=256,
    rope_scaling=dict(rope_type="linear", factor=8.0), tie_word_embeddings=True,
)  # fmt: skip
MINISTRAL_3_8B = LLAMA_3_8B | dict(
    model_type="ministral3", num_hidden_layers=34, vocab_size=131072, head_dim=128,
    max_position_embeddings=262144,
    rope_parameters=dict(
        rope_type="yarn", rope_theta=1e6, factor=16.0, original_max_position_embeddings=16384,
        mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1,
    ),
)  # fmt: skip
QWEN3_30B_A3B = dict(
    model_type="qwen3_moe", hidden_size=2048, intermediate_size=6144, num_hidden_layers=48,
    num_attention_heads=32, num_key_value_heads=4, head_dim=128, vocab_size=151936,
    num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    decoder_sparse_step=1, mlp_only_layers=[], rms_norm_eps=1e-6, rope_theta=1e6,
    max_position_embeddings=40960, tie_word_embeddings=False,
)  # fmt: skip
QWEN3_5_9B = dict(
    model_type="qwen3_5", hidden_size=4096, intermediate_size=12288, num_hidden_layers=32,
    num_attention_heads=16, num_key_value_heads=4, head_dim=256, vocab_size=248320,
    full_attention_interval=4, linear_num_key_heads=16, linear_num_value_heads=32,
    linear_key_head_dim=128, linear_value_head_dim=128, linear_conv_kernel_dim=4,
    rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25),
    tie_word_embeddings=False,
)  # fmt: skip
QWEN3_5_27B = QWEN3_5_9B | dict(
    hidden_size=5120, intermediate_size=17408, num_hidden_layers=64, num_attention_heads=24,
    linear_num_value_heads=48,
)  # fmt: skip
QWEN3_5_35B_A3B = QWEN3_5_9B | dict(
    model_type="qwen3_5_moe", hidden_size=2048, num_hidden_layers=40, num_key_value_heads=2,
    num_experts=256, num_experts_per_tok=8, moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
)  # fmt: skip
GEMMA_4_E4B = dict(
    model_type="gemma4_text", hidden_size=2560, intermediate_size=10240, num_hidden_layers=42,
    num_attention_heads=8, num_key_value_heads=2, head_dim=256, global_head_dim=512,
    vocab_size=262144, num_kv_shared_layers=18, hidden_size_per_layer_input=256,
    sliding_window=512, sliding_window_pattern=6, use_double_wide_mlp=False,
    tie_word_embeddings=True,
)  # fmt: skip
GEMMA_4_26B_A4B = GEMMA_4_E4B | dict(
    hidden_size=2816, intermediate_size=2112, num_hidden_layers=30, num_attention_heads=16,
    num_key_value_heads=8, num_global_key_value_heads=2, attention_k_eq_v=True,
    num_kv_shared_layers=0, hidden_size_per_layer_input=0, sliding_window=1024,
    enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
    layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 5,
)  # fmt: skip
GPT_OSS_20B = dict(
    model_type="gpt_oss", hidden_size=2880, intermediate_size=2880, num_hidden_layers=24,
    num_attention_heads=64, num_key_value_heads=8, head_dim=64, vocab_size=201088,
    num_local_experts=32, num_experts_per_tok=4, sliding_window=128, rope_theta=150000,
    tie_word_embeddings=False,
)  # fmt: skip
SMOLLM2_135M = LLAMA_3_8B | dict(
    hidden_size=576, intermediate_size=1536, num_hidden_layers=30, num_attention_heads=9,
    num_key_value_heads=3, vocab_size=49152, tie_word_embeddings=True,
)  # fmt: skip
SMOLLM2_1_7B = SMOLLM2_135M | dict(
    hidden_size=2048, intermediate_size=8192, num_hidden_layers=24, num_attention_heads=32,
    num_key_value_heads=32,
)  # fmt: skip
MODELS = {
    "Llama-3-8B": LLAMA_3_8B,
    "Gemma-3-4B": GEMMA_3_4B,
    "Ministral-3-8B": MINISTRAL_3_8B,
    "Qwen3-30B-A3B": QWEN3_30B_A3B,
    "Qwen3.5-9B": QWEN3_5_9B,
    "Qwen3.5-27B": QWEN3_5_27B,
    "Qwen3.5-35B-A3B": QWEN3_5_35B_A3B,
    "Gemma-4-E4B": GEMMA_4_E4B,
    "Gemma-4-26B-A4B": GEMMA_4_26B_A4B,
    "gpt-oss-20b": GPT_OSS_20B,
}
_SHARES = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
_SHARES |= {f"in_proj_{part}": "in_proj_qkv" for part in "zba"}
_UNROUNDED = ("gate", "router", "shared_expert_gate", "conv1d")


def shortened(config: Config, layers: int) -> Config:
    """With fewer decoder layers. Gemma 4 keeps sharing keys if there are enough."""
    shared = {"num_kv_shared_layers": max(layers - 6, 0), "vocab_size_per_layer_input": 32768}
    kinds = {key: x[-layers:] for key, x in config.items() if key == "layer_types"}
    shares = config.get("num_kv_shared_layers")
    return config | kinds | {"num_hidden_layers": layers} | (shared if shares else {})


def _matrices(weights: Weights) -> list[str]:
    """The paths of those that `convert` rounds."""
    names = [name for name, x in weights.items() if name.endswith(".weight") and x.ndim > 1]
    paths = [name.removesuffix(".weight") for name in names]
    return [path for path in paths if path.rpartition(".")[2] not in _UNROUNDED]


def dense_weights(config: Config, dtype: mx.Dtype = mx.bfloat16) -> Weights:
    mx.random.seed(0)
    weights, adds_one = {}, config["model_type"] == "gemma3_text"  # to each norm's gain
    for name, x in tree_flatten(empty_model(config).parameters()):
        values = mx.random.normal(x.shape)
        if name.endswith("bias"):
            values = 0.1 * values
        elif x.ndim == 1:
            values = 0.1 * values + (not adds_one)
        else:
            values = values / x.shape[-1] ** 0.5
        weights[name] = values.astype(dtype)
    if config["tie_word_embeddings"]:
        weights.pop("lm_head.weight", None)
    return weights


def packed_weights(
    config: Config, dtype: mx.Dtype = mx.bfloat16, bits: int = 4, group_size: int = 64
) -> Weights:
    """Random codes, in the layout of `mlx_lm.convert -q`."""
    weights = dense_weights(config, dtype)
    for path in _matrices(weights):
        *rows, width = weights[f"{path}.weight"].shape
        step, groups = 3.5 / 2**bits / width**0.5, (*rows, width // group_size)
        scales = mx.random.uniform(0.8 * step, 1.2 * step, groups, dtype)
        parts = {"weight": _random_words(*rows, width * bits // 32), "scales": scales}
        parts["biases"] = scales * ((1 - 2**bits) / 2)
        mx.eval(parts)
        weights |= {f"{path}.{name}": x for name, x in parts.items()}
    return weights


def _random_words(*shape: int) -> mx.array:
    if kernels.on_cpu():  # where MLX's generator takes minutes for a large model
        return mx.array(np.random.default_rng(shape).integers(0, 2**32, shape, np.uint32))
    halves = mx.random.randint(0, 2**16, (*shape[:-1], 2 * shape[-1]), mx.uint16)
    return halves.view(mx.uint32)


def trellis_weights(
    config: Config, words: int, dtype: mx.Dtype = mx.bfloat16
) -> tuple[Weights, list[Config]]:
    """Random rings of `words / 2` bits a weight, and their records."""
    weights, records = dense_weights(config, dtype), []
    for path in _matrices(weights):
        (*experts, rows, width), by_token = weights[f"{path}.weight"].shape, "layers" not in path
        bands = -(-rows // BAND)
        layout = TrellisLayout(rows, 32, (Run(bands, words, 13),), not by_token, by_token)
        records.append({"path": path, **layout._asdict()})
        weights[f"{path}.weight"] = _random_words(*experts, bands * words, width)
        weights[f"{path}.cell_scales"] = mx.full(
            (*experts, bands, width // 32), 0.8 / width**0.5, dtype
        )
        weights[f"{path}.output_scales"] = mx.random.uniform(0.8, 1.2, (*experts, rows), dtype)
        if by_token:
            weights[f"{path}.positions"] = mx.random.permutation(rows).astype(mx.uint32)
        mx.eval(weights[f"{path}.weight"])
    return weights, records


def rotated(
    config: Config, weights: Weights, trellis: Sequence[Config] = ()
) -> tuple[nn.Module, Config]:
    """A plain model with a transform wherever `convert` puts one, and its config."""
    weights, modules = dict(weights), []
    dense = dict(tree_flatten(empty_model(config).parameters()))
    inside_values = family_of(config).values == "untouched"
    for path in _matrices(weights):
        parent, _, leaf = path.rpartition(".")
        if leaf in _SHARES:
            modules.append({"path": path, "block": 64, "shares": f"{parent}.{_SHARES[leaf]}"})
        elif leaf != "o_proj" or not inside_values:
            by_token = leaf.startswith(("embed_tokens", "lm_head"))
            modules.append({"path": path, "block": 64, "centred": by_token})
            width = dense[f"{path}.weight"].shape[-1]
            weights[f"{path}.signs"] = mx.where(mx.random.bernoulli(shape=(width,)), 1.0, -1.0)
            weights[f"{path}.input_scales"] = mx.random.uniform(0.8, 1.2, (width,), mx.float16)
            if by_token:
                weights[f"{path}.row_mean"] = 0.1 * mx.random.normal((width,)) / width**0.5
    recipe = {
        "format_version": 3,
        "trellis": list(trellis),
        "base_model_type": config["model_type"],
        "modules": modules,
    }
    config = config | {"model_type": MODEL_TYPE, CONFIG_KEY: recipe}
    return build(config, weights), config
