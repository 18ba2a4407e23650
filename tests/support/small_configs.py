"""A small config for any model type of mlx-lm."""

import dataclasses

import mlx_lm.utils

from . import seeded

# Small values under the names that configs give them.
_NAMES = {
    128: "hidden_size d_model n_embd n_embed model_dim dim embedding_size lru_width block_dim",
    256: "intermediate_size ffn_hidden_size n_inner ffn_dim intermediate_size_mlp block_ff_dim "
    "mlp_hidden_size ff_intermediate_size max_position_embeddings n_positions n_ctx seq_length "
    "dim_model_base original_max_position_embeddings",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank expert_ffn_hidden_size moe_ffn_hidden_size index_topk "
    "attention_chunk_size moe_shared_expert_intermediate_size",
    32: "head_dim v_head_dim qk_nope_head_dim kv_channels linear_key_head_dim index_head_dim "
    "linear_value_head_dim swa_head_dim swa_v_head_dim mamba_head_dim mamba_d_head",
    16: "qk_rope_head_dim state_size ssm_state_size mamba_d_state time_step_rank sliding_window "
    "sliding_window_size attention_window_size",
    4: "num_hidden_layers n_layer n_layers num_layers num_transformer_layers num_attention_heads "
    "n_head n_heads num_heads num_key_value_heads num_kv_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts conv_kernel mamba_d_conv linear_conv_kernel_dim conv1d_width "
    "linear_num_key_heads linear_num_value_heads index_n_heads swa_num_attention_heads "
    "swa_num_key_value_heads conv_L_cache",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k sliding_window_pattern "
    "full_attention_interval mamba_expand",
    1: "n_group topk_group n_groups mamba_n_groups n_shared_experts num_shared_experts "
    "first_k_dense_replace decoder_sparse_step moe_layer_freq interleave_moe_layer_step "
    "num_dense_layers",
    260: "vocab_size",
}  # fmt: skip
SMALL = {name: value for value, names in _NAMES.items() for name in names.split()}
_STRUCTURED = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    "hidden_act": "silu",
}
_TEXT = dict(rope_theta=1e4, attention_bias=False, use_qk_norm=True, norm_topk_prob=True)
_YARN = dict(type="yarn", factor=2.0, original_max_position_embeddings=128, mscale_all_dim=1.0)
_HYBRID = dict(layer_types=["conv", "full_attention"] * 2, block_auto_adjust_ff_dim=False)
_LONGCAT = dict(
    mla_scale_q_lora=True,
    mla_scale_kv_lora=True,
    zero_expert_type="identity",
    attention_method="MLA",
)
_SCALED_BY_POSITION = _YARN | dict(rope_theta=1e4, llama_4_scaling_beta=0.1)
_LLAMA4 = dict(no_rope_layers=[1, 1, 1, 0], moe_layers=[])
# What the generic values do not cover.
_CHANGES: dict[str, seeded.Config] = {
    "bailing_moe_linear": dict(layer_group_size=2),
    "deepseek_v2": dict(rope_scaling=_YARN),
    "exaone4": dict(sliding_window_pattern="LG"),
    "falcon_h1": dict(mamba_d_ssm=128, mamba_n_heads=4),
    "gemma4": dict(text_config=seeded.family_config("gemma4_text")),
    "glm_moe_dsa": dict(topk_method="noaux_tc"),
    "gptj": dict(rotary_dim=16),
    "granitemoehybrid": dict(layer_types=["attention"] * 4, mamba_n_heads=8),
    "hunyuan": dict(rope_scaling=dict(type="dynamic", alpha=1.0, factor=1.0)),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1, expert_layer_period=2),
    "lfm2": _HYBRID,
    "lfm2_moe": _HYBRID,
    "llama4_text": _LLAMA4,
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT | dict(ngram_vocab_size_ratio=2),
    "mamba2": dict(time_step_limit=[0.0, 100.0], num_heads=8),
    "minimax": dict(rotary_dim=16),
    "ministral3": dict(rope_parameters=_SCALED_BY_POSITION),
    "mistral4": dict(rope_parameters=_SCALED_BY_POSITION),
    "nemotron": dict(hidden_act="relu2"),
    "nemotron_h": dict(
        hybrid_override_pattern=list("M*-M"),
        mamba_num_heads=4,
        layer_types=["mamba", "attention", "mlp", "mamba"],
    ),
    "olmo_hybrid": dict(layer_types=["linear_attention", "full_attention"] * 2),
    "openelm": dict(
        num_query_heads=[4] * 4, num_kv_heads=[2] * 4, ffn_multipliers=[2.0] * 4, ffn_dim_divisor=64
    ),
    "phi3small": dict(vocab_size=100352),  # it writes to fixed places in its logits
    "plamo": dict(n_shared_head=2),
    "recurrent_gemma": dict(block_types=["recurrent", "attention"], num_key_value_heads=1),
}
_BY_TYPE = {"bool": False, "float": 1.0, "int": 1, "list": []}


def small_config(kind: str) -> seeded.Config:
    if kind in seeded.FAMILIES:
        return seeded.family_config(kind)
    config = {}
    for field in dataclasses.fields(mlx_lm.utils._get_classes({"model_type": kind})[1]):
        name, written = field.name, str(field.type).lower()
        required = field.default is field.default_factory is dataclasses.MISSING
        if name in _STRUCTURED and (required or field.default is None):
            config[name] = _STRUCTURED[name]
        elif name in SMALL and "list" not in written:
            config[name] = SMALL[name]
        elif required and "eps" in name:
            config[name] = 1e-5
        elif required and ("theta" in name or "base" in name):
            config[name] = 10000.0
        elif required and name == "text_config":
            config[name] = small_config("llama") | SMALL | _STRUCTURED | _TEXT
        elif required:
            config[name] = next((v for k, v in reversed(_BY_TYPE.items()) if k in written), None)
    return config | _CHANGES.get(kind, {}) | {"model_type": kind}
