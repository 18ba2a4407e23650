"""Small seeded models in Hugging Face's own layout, for the tests and the other scripts.

They are awkward on purpose: norm gains far from 1, outlier channels, an embedding whose mean is
not 0, and RoPE stated only under `rope_parameters`, as transformers 5 saves it.
"""

import json
import re
import zlib
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlx_hadamard.checkpoint.building import empty_model
from mlx_hadamard.checkpoint.config import read_config

Config = dict[str, Any]
Weights = dict[str, mx.array]

SPECIALS = ["<s>", "</s>", "<|user|>", "<|assistant|>"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
COMMON = dict(
    vocab_size=260, hidden_size=128, intermediate_size=192, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=256, rms_norm_eps=1e-5,
    tie_word_embeddings=False, bos_token_id=0, eos_token_id=1, pad_token_id=None,
    rope_parameters=dict(rope_type="default", rope_theta=500.0),
)  # fmt: skip
_TIED = dict(tie_word_embeddings=True)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
_ALTERNATING = dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"])
_LOCAL = dict(rope_type="default", rope_theta=100.0)
_GEMMA = dict(head_dim=64, query_pre_attn_scalar=48, hidden_activation="gelu_pytorch_tanh") | _TIED
_GEMMA3 = _GEMMA | _ALTERNATING | dict(
    _sliding_window_pattern=2,
    rope_parameters=dict(
        full_attention=dict(rope_type="linear", factor=2.0, rope_theta=500.0),
        sliding_attention=_LOCAL,
    ),
)  # fmt: skip
_QWEN3_5 = dict(
    head_dim=64, full_attention_interval=2, layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32,
    linear_value_head_dim=32, linear_conv_kernel_dim=4,
    rope_parameters=dict(
        rope_type="default", rope_theta=500.0, partial_rotary_factor=0.25, mrope_section=[3, 3, 2]
    ),
)  # fmt: skip
_MINISTRAL3 = dict(
    head_dim=32,
    rope_parameters=dict(
        rope_type="yarn", rope_theta=500.0, factor=16.0, original_max_position_embeddings=16,
        mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.3,
    ),
)  # fmt: skip
FAMILIES: dict[str, Config] = {
    "llama": _TIED,
    "mistral": dict(head_dim=64, sliding_window=None),
    "ministral3": _MINISTRAL3,
    "mistral3": _MINISTRAL3 | _TIED,
    "qwen2": {},
    "qwen3": dict(head_dim=64) | _TIED,
    "qwen3_moe": _EXPERTS | dict(
        head_dim=32, decoder_sparse_step=1, mlp_only_layers=[0], norm_topk_prob=True
    ),
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
    "qwen3_5": _QWEN3_5 | _TIED,
    "qwen3_5_moe": _QWEN3_5 | _EXPERTS | dict(shared_expert_intermediate_size=64),
    "gemma2": _GEMMA | dict(attn_logit_softcapping=5.0, final_logit_softcapping=30.0),
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA | dict(
        num_hidden_layers=4, num_kv_shared_layers=2, sliding_window=8, global_head_dim=128,
        layer_types=["sliding_attention", "full_attention"] * 2, use_double_wide_mlp=True,
        vocab_size_per_layer_input=260, hidden_size_per_layer_input=64,
        final_logit_softcapping=30.0,
        rope_parameters=dict(
            full_attention=dict(
                rope_type="proportional", partial_rotary_factor=0.25, rope_theta=500.0
            ),
            sliding_attention=_LOCAL,
        ),
    ),
    "phi3": dict(original_max_position_embeddings=256),
    "gpt2": _TIED | dict(
        n_embd=128, n_head=4, n_layer=2, n_positions=256, layer_norm_epsilon=1e-5,
        num_key_value_heads=4, activation_function="gelu_new", rope_parameters=None,
    ),
    "gpt_neox": dict(
        layer_norm_eps=1e-5, num_key_value_heads=4, intermediate_size=512, hidden_act="gelu",
        use_parallel_residual=True,
        rope_parameters=dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=0.25),
    ),
    "gpt_oss": _ALTERNATING | dict(
        head_dim=64, num_local_experts=4, num_experts_per_tok=2, intermediate_size=128
    ),
    "deepseek_v3": dict(
        num_key_value_heads=4, q_lora_rank=64, kv_lora_rank=64, qk_rope_head_dim=16,
        qk_nope_head_dim=64, v_head_dim=64, n_routed_experts=4, n_shared_experts=1, n_group=1,
        topk_group=1, num_experts_per_tok=2, moe_intermediate_size=64, first_k_dense_replace=1,
        routed_scaling_factor=1.0, norm_topk_prob=True,
    ),
}  # fmt: skip

# Every described family, and of Gemma 4 also the form with experts.
PROGRAMS = {kind: (kind, {}) for kind in FAMILIES if kind != "deepseek_v3"}
PROGRAMS["gemma4 with experts"] = "gemma4_text", dict(
    enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=64,
    attention_k_eq_v=True, num_global_key_value_heads=1, hidden_size_per_layer_input=0,
    num_hidden_layers=2, num_kv_shared_layers=0,
    layer_types=["sliding_attention", "full_attention"],
)  # fmt: skip

_WRAPPERS = dict(qwen3_5="qwen3_5_text", qwen3_5_moe="qwen3_5_moe_text", mistral3="ministral3")

# From mlx-lm's names back to those that transformers saves.
_RENAMES = {
    "gpt2": [(r"^model\.", "")],
    "gpt_neox": [(r"model\.h\.", "model.layers."), (r"^model\.embed_out", "embed_out"),
                 (r"^model\.", "gpt_neox.")],
    "qwen3_5": [(r"^language_model\.model", "model.language_model"), (r"^language_model\.", "")],
    "mixtral": [(r"(\d)\.gate_proj", r"\1.w1"), (r"(\d)\.down_proj", r"\1.w2"),
                (r"(\d)\.up_proj", r"\1.w3")],
}  # fmt: skip
_RENAMES["qwen3_5_moe"] = _RENAMES["qwen3_5"]


def write_tokenizer(folder: Path, chat: bool = True) -> None:
    """One token for each byte."""
    vocabulary = {token: i for i, token in enumerate(SPECIALS)}
    for symbol in sorted(pre_tokenizers.ByteLevel.alphabet()):
        vocabulary[symbol] = len(vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", bos_token="<s>", eos_token="</s>")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if chat:
        (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def random_tensor(name: str, shape: tuple[int, ...], kind: str, seed: int) -> np.ndarray:
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    x, table = rng.standard_normal(shape, np.float32), re.search("embed_(tokens|in)|w[tp]e", name)
    if len(shape) == 1 and name.endswith("weight"):
        gain = np.exp(0.4 * x) * np.where(np.arange(len(x)) % 41 == 7, 4, 0.7)
        stored_less_one = kind in ("gemma2", "gemma3", "gemma3_text") or (
            kind.startswith("qwen3_5") and "linear_attn" not in name
        )
        return gain - stored_less_one
    if len(shape) == 1 or name.endswith("bias"):
        return 0.2 * x + name.endswith(("scalar", "scale"))
    if table:
        return 0.1 * x + 0.03
    return x * np.exp(0.4 * rng.standard_normal(shape[-1], np.float32)) * 0.6 / np.sqrt(shape[-1])


def _regroup(weights: Weights, kind: str) -> None:
    """Stack or split experts and latent attention the way that each family is published."""
    for name in [name for name in weights if ".switch_mlp." in name and kind != "qwen3_5_moe"]:
        for expert, matrix in enumerate(weights.pop(name)):
            weights[name.replace("switch_mlp", f"experts.{expert}")] = matrix
    for name in [n for n in weights if re.search(r"\.(switch_\w+|experts)\.gate_proj\.weight", n)]:
        old = name.removesuffix(".gate_proj.weight")
        new = re.sub(r"(experts\.)?switch_\w+", "experts", old)
        gate, up, down = (weights.pop(f"{old}.{n}_proj.weight") for n in ("gate", "up", "down"))
        if kind != "gpt_oss":
            weights[f"{new}.gate_up_proj"] = mx.concatenate([gate, up], axis=1)
            weights[f"{new}.down_proj"] = down
            continue
        biases = [weights.pop(f"{old}.{n}_proj.bias") for n in ("gate", "up", "down")]
        weights[f"{new}.gate_up_proj_bias"] = mx.stack(biases[:2], axis=2).flatten(1, 2)
        weights[f"{new}.down_proj_bias"] = biases[2]
        for part, w in ("gate_up", mx.stack([gate, up], axis=2).flatten(1, 2)), ("down", down):
            codes, weights[f"{new}.{part}_proj_scales"] = mx.quantize(w, mode="mxfp4")
            weights[f"{new}.{part}_proj_blocks"] = mx.unflatten(codes.view(mx.uint8), -1, (-1, 16))
    for name in [name for name in weights if name.endswith("embed_q.weight")]:
        parts = (
            weights.pop(name).swapaxes(1, 2),
            weights.pop(name.replace("embed_q", "unembed_out")),
        )
        weights[name.replace("embed_q", "kv_b_proj")] = mx.concatenate(parts, axis=1).flatten(0, 1)


def _as_published(weights: Weights, kind: str) -> Weights:
    _regroup(weights, kind)
    published = {}
    for name, tensor in weights.items():
        if kind == "gpt2" and re.search(r"\.c_\w+\.weight", name):
            tensor = tensor.T
        if name.endswith("conv1d.weight"):
            tensor = tensor.swapaxes(1, 2)
        for pattern, replacement in _RENAMES.get(kind, ()):
            name = re.sub(pattern, replacement, name)
        published[name] = mx.contiguous(tensor)
    return published


def family_config(kind: str, **changes: Any) -> Config:
    config = COMMON | FAMILIES.get(kind, {}) | changes
    meant = ("pad_token_id", "sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
    config = {key: value for key, value in config.items() if value is not None or key in meant}
    if kind in _WRAPPERS:
        inner = {"model_type": _WRAPPERS[kind]} | config
        config = {"text_config": inner, "tie_word_embeddings": inner["tie_word_embeddings"]}
    if kind == "mistral3":  # without this, transformers would build a tower of full size
        config["vision_config"] = dict(
            model_type="pixtral",
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
        )
    if kind == "gpt_oss":
        config["quantization_config"] = {"quant_method": "mxfp4"}
    return {"model_type": kind} | config


def write_model(folder: Path, config: Config, dtype: mx.Dtype = mx.float32, seed: int = 0) -> Path:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    kind, read = config["model_type"], read_config(folder)
    weights = {
        name: mx.array(random_tensor(name, tensor.shape, kind, seed), mx.float32).astype(dtype)
        if mx.issubdtype(tensor.dtype, mx.floating)
        else tensor
        for name, tensor in tree_flatten(empty_model(read).parameters())
    }
    if kind in FAMILIES:
        if config["tie_word_embeddings"]:
            weights.pop("lm_head.weight", None)
        weights = _as_published(weights, kind)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})
    write_tokenizer(folder)
    return folder


def add_heads(folder: Path) -> Path:
    """Gives a Qwen3.5 one layer for multi-token prediction, under the published names."""
    config, path = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    settings, weights = config["text_config"], mx.load(str(path))
    settings["mtp_num_hidden_layers"], width = 1, settings["hidden_size"]
    like = f"model.language_model.layers.{settings['layer_types'].index('full_attention')}."
    shapes = {k.replace(like, "mtp.layers.0."): x.shape for k, x in weights.items() if like in k}
    shapes["mtp.fc.weight"] = width, 2 * width
    for name in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        shapes[f"mtp.{name}.weight"] = (width,)
    mx.eval(weights)
    dtype = next(iter(weights.values())).dtype
    for name, shape in shapes.items():
        weights[name] = mx.array(random_tensor(name, shape, "qwen3_5", 0), mx.float32).astype(dtype)
    mx.save_safetensors(str(path), weights, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def scale_gemma4_gains(folder):
    """With gains near 1, a seeded Gemma 4 magnifies any rounding far more than other families do.

    It does not divide its scores by the root of the head size, so every softmax would be nearly an
    argmax. And it adds twelve normed branches to its stream, where the others add four. Its router
    does divide by the root of the width, so there the gains would hardly matter.
    """
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    for name, x in weights.items():
        if "k_norm" in name:
            weights[name] = x / len(x) ** 0.5
        elif ".post_" in name:
            weights[name] = x / 3
        elif name.endswith("router.scale"):
            weights[name] = x * len(x) ** 0.5
        elif name.endswith("per_expert_scale"):
            weights[name] = x * mx.linspace(0.5, 1.5, len(x)).astype(x.dtype)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})


def write_program(folder, name):
    """The source of one of `PROGRAMS`."""
    kind, changes = PROGRAMS[name]
    write_model(folder, family_config(kind, **changes))
    if kind == "gemma4_text":
        scale_gemma4_gains(folder)
    return folder
