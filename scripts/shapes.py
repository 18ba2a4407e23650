"""Seeded random models of real shapes, made on the device, for speed measurements."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_hadamard.checkpoint.building import build, empty_model
from mlx_hadamard.portable.model import CONFIG_KEY, MODEL_TYPE
from mlx_hadamard.portable.trellis import BAND, Run, TrellisLayout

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
_SHARES = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}


def dense_weights(config: Config, dtype: mx.Dtype = mx.bfloat16) -> Weights:
    mx.random.seed(0)
    weights = {}
    for name, x in tree_flatten(empty_model(config).parameters()):
        values = mx.random.normal(x.shape)
        if x.ndim == 1:
            values = 0.1 * values + (config["model_type"] == "llama")  # Gemma adds the 1 itself
        weights[name] = (values / x.shape[-1] ** 0.5 if x.ndim > 1 else values).astype(dtype)
    if config["tie_word_embeddings"]:
        weights.pop("lm_head.weight", None)
    return weights


def packed_weights(config: Config, dtype: mx.Dtype = mx.bfloat16) -> Weights:
    """4 bits in groups of 64, as `mlx_lm.convert -q` makes them."""
    weights = dense_weights(config, dtype)
    for path in [name.removesuffix(".weight") for name, x in weights.items() if x.ndim == 2]:
        parts = mx.quantize(weights[f"{path}.weight"], 64, 4)
        mx.eval(parts)
        weights |= dict(
            zip((f"{path}.{n}" for n in ("weight", "scales", "biases")), parts, strict=True)
        )
    return weights


def trellis_weights(
    config: Config, words: int, dtype: mx.Dtype = mx.bfloat16
) -> tuple[Weights, list[Config]]:
    """Random rings of `words / 2` bits a weight, and their records."""
    weights, records = dense_weights(config, dtype), []
    for path in [name.removesuffix(".weight") for name, x in weights.items() if x.ndim == 2]:
        (rows, width), by_token = weights[f"{path}.weight"].shape, "layers" not in path
        bands = -(-rows // BAND)
        layout = TrellisLayout(rows, 32, (Run(bands, words, 13),), not by_token, by_token)
        records.append({"path": path, **layout._asdict()})
        halves = mx.random.randint(0, 2**16, (bands * words, 2 * width), mx.uint16)
        weights[f"{path}.weight"] = halves.view(mx.uint32)
        weights[f"{path}.cell_scales"] = mx.full((bands, width // 32), 0.8 / width**0.5, dtype)
        weights[f"{path}.output_scales"] = mx.random.uniform(0.8, 1.2, (rows,), dtype)
        if by_token:
            weights[f"{path}.positions"] = mx.random.permutation(rows).astype(mx.uint32)
        mx.eval(weights[f"{path}.weight"])
    return weights, records


def rotated(
    config: Config, weights: Weights, trellis: Sequence[Config] = ()
) -> tuple[nn.Module, Config]:
    """A plain model with a transform wherever `convert` puts one, and its config."""
    weights, modules = dict(weights), []
    for path in [
        name.removesuffix(".weight")
        for name, x in weights.items()
        if name.endswith(".weight") and x.ndim == 2
    ]:
        parent, _, leaf = path.rpartition(".")
        if leaf in _SHARES:
            modules.append({"path": path, "block": 64, "shares": f"{parent}.{_SHARES[leaf]}"})
        elif leaf != "o_proj":  # its transform is inside the values
            modules.append({"path": path, "block": 64})
            width = (1 if trellis else 8) * weights[f"{path}.weight"].shape[-1]
            weights[f"{path}.signs"] = mx.where(mx.random.bernoulli(shape=(width,)), 1.0, -1.0)
            weights[f"{path}.input_scales"] = mx.random.uniform(0.8, 1.2, (width,), mx.float16)
    recipe = {
        "format_version": 3,
        "trellis": list(trellis),
        "base_model_type": config["model_type"],
        "modules": modules,
    }
    config = config | {"model_type": MODEL_TYPE, CONFIG_KEY: recipe}
    return build(config, weights), config
