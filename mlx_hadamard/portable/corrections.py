"""Builds mlx-lm's model for a config, and makes it compute what transformers does.

A module that mlx-lm has right is left as it is. The config is expected with transformers'
defaults filled in, as a checkpoint of this package has it.
"""
# ruff: noqa: SIM905  (lists of names are shorter as strings)

import contextlib
import copy
import importlib
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.utils

from .attention import correct_attention, correct_windows
from .feed_forward import activation_key, correct_feed_forward, correct_jamba_routers
from .layers import extend
from .long_rope import RereadsText
from .rope import ROPE_TYPES, correct_rope, rope_of_layer

# Beside those with a corrected activation, the types whose RoPE is that of transformers.
_USUAL_ROPE = (
    "apertus bitnet dbrx exaone exaone_moe falcon_h1 gemma3n gpt_oss "
    "granitemoehybrid lfm2 lfm2_moe llama4 longcat_flash minimax_m3_vl "
    "nanochat nemotron olmo_hybrid "
    "qwen3_next recurrent_gemma"
).split()
_NO_SCALING = {"deepseek_v2": {"factor": 1}, "minicpm3": {}}  # these two take no None
ALWAYS_TIED = ("gemma", "gemma2", "gpt2")


def architecture(config: dict[str, Any]) -> tuple[Any, Any]:
    """mlx-lm's `Model` and `ModelArgs` for a config. Some types run as another one there."""
    kind, named = config["model_type"], config.get("architectures") or []
    by_class = getattr(mlx_lm.utils, "MODEL_ARCHITECTURE_REMAPPING", {})
    by_type = getattr(mlx_lm.utils, "MODEL_REMAPPING", {})
    found = [other for (owner, name), other in by_class.items() if owner == kind and name in named]
    module = f"mlx_lm.models.{found[0] if found else by_type.get(kind, kind)}"
    try:
        classes = importlib.import_module(module)
    except ImportError as error:
        raise ValueError(f"This mlx-lm has no model of type {kind}. Upgrade it.") from error
    return classes.Model, classes.ModelArgs


def language_kind(config: dict[str, Any]) -> str:
    """The type of the language model, which is the same inside a wrapper and by itself."""
    kind = (config.get("text_config") or {}).get("model_type") or config["model_type"]
    return kind.removesuffix("_text")


def is_corrected(kind: str) -> bool:
    return activation_key(kind) is not None or kind in _USUAL_ROPE


class _StatedHead(nn.Module):
    """Mixin for a whole model whose head has the weights and the cap that the config states."""

    def __call__(self, inputs: mx.array, cache: Any = None, **kwargs: Any) -> mx.array:
        body = self.model
        head = self.get("lm_head") or body.get("lm_head") or body.embed_tokens.as_linear
        logits = head(body(inputs, cache, **kwargs))
        return self.cap * mx.tanh(logits / self.cap) if self.cap else logits


class _ScaledTiedHead(nn.Module):
    """Mixin for MiniCPM3. mlx-lm scales its logits only if the head has weights of its own."""

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        return super().__call__(*args, **kwargs) * self.args.dim_model_base / self.args.hidden_size


class _ExactEmbeddingScale(nn.Module):
    """Mixin for the body of Gemma 3. mlx-lm rounds its scale to bfloat16 in every dtype."""

    def __call__(
        self, inputs: mx.array, cache: Any = None, input_embeddings: Any = None
    ) -> mx.array:
        x = self.embed_tokens(inputs) if input_embeddings is None else input_embeddings
        return super().__call__(inputs, cache, x if x.dtype == mx.bfloat16 else x * self.lost)


def _correct_head(model: nn.Module, kind: str, config: dict[str, Any]) -> set[str]:
    keys, cap = set(), config.get("final_logit_softcapping") if kind in ("gemma2", "gemma3") else 0
    if "language_model" in model:  # transformers' wrapper of Gemma 3 applies no cap
        return set()
    if kind == "minicpm3" and model.args.tie_word_embeddings:
        extend(model, _ScaledTiedHead)
        return {"dim_model_base"}
    if kind in ALWAYS_TIED and config.get("tie_word_embeddings") is False:
        owner = model.model if kind == "gpt2" else model  # its `sanitize` puts every name there
        rows, width = model.model["wte" if kind == "gpt2" else "embed_tokens"].weight.shape
        owner.lm_head = nn.Linear(width, rows, bias=False)
        keys.add("tie_word_embeddings")
    if kind == "gemma2":
        cap = model.final_logit_softcapping
    if (kind == "gemma2" and not cap) or (kind == "gemma3" and cap):
        keys.add("final_logit_softcapping")
    if keys:
        extend(model, _StatedHead)
        model.cap = cap
    return keys


def _correct_hybrid_layers(model: nn.Module, layer_types: list[str]) -> bool:
    """mlx-lm's Qwen3.5 knows only a fixed interval between the layers with full attention."""
    body, args = model.language_model.model, copy.copy(model.language_model.args)
    linear = [layer_type == "linear_attention" for layer_type in layer_types]
    if linear == [layer.is_linear for layer in body.layers] and body.fa_idx < len(linear):
        return False
    args.full_attention_interval = 2
    body.layers = [type(body.layers[0])(args, 0 if each else 1) for each in linear]
    body.ssm_idx, body.fa_idx = (linear.index(x) if x in linear else None for x in (True, False))
    return True


def _correct_norms(layers: list[nn.Module], eps: float) -> set[str]:
    """mlx-lm's RecurrentGemma gives the config's epsilon only to the last norm."""
    norms = [layer[name] for layer in layers for name in ("temporal_pre_norm", "channel_pre_norm")]
    keys = {"rms_norm_eps" for norm in norms if norm.eps != eps}
    for norm in norms:
        norm.eps = eps
    return keys


def _stock_model(config: dict[str, Any], with_scaling: bool) -> nn.Module:
    model_class, args_class = architecture(config)
    config = copy.deepcopy(config)  # some architectures change theirs
    settings = config.get("text_config") or config
    if not with_scaling:
        settings["rope_scaling"] = None
    if language_kind(config) in _NO_SCALING and not settings.get("rope_scaling"):
        settings["rope_scaling"] = _NO_SCALING[language_kind(config)]
    return model_class(args_class.from_dict(config))


def _buildable_model(config: dict[str, Any]) -> nn.Module:
    """Some architectures refuse a type of RoPE that is about to be replaced anyway."""
    kind, settings = language_kind(config), config.get("text_config") or config
    rope_type = rope_of_layer(settings, 0)["rope_type"]
    if not is_corrected(kind) or rope_type not in ROPE_TYPES[1:]:
        return _stock_model(config, with_scaling=True)
    if rope_type != "longrope":  # mlx-lm's LongRoPE forgets how the channels pair up
        with contextlib.suppress(ValueError, TypeError, KeyError, AssertionError):
            return _stock_model(config, with_scaling=True)
    replaceable = correct_rope(_stock_model(config, with_scaling=False).layers, kind, settings)
    return _stock_model(config, with_scaling=not replaceable)


def corrected_model(config: dict[str, Any]) -> tuple[nn.Module, list[str]]:
    """The model without its weights, and the keys that mlx-lm alone would compute differently."""
    kind, settings = language_kind(config), config.get("text_config") or config
    model = _buildable_model(config)
    keys = _correct_head(model, kind, config)
    if kind in ("qwen3_5", "qwen3_5_moe") and settings.get("layer_types"):
        keys |= {"layer_types"} if _correct_hybrid_layers(model, settings["layer_types"]) else set()
    if kind == "gemma3":
        body = model.get("language_model", model).model
        extend(body, _ExactEmbeddingScale)
        scale = body.args.hidden_size**0.5
        body.lost = scale / mx.array(scale, mx.bfloat16).item()
    if kind in _NO_SCALING and not settings.get("rope_scaling"):
        keys.add("rope_scaling")
    if kind == "jamba":
        keys |= correct_jamba_routers(model.layers)
    if kind == "recurrent_gemma":
        keys |= _correct_norms(model.layers, settings["rms_norm_eps"])
    if not is_corrected(kind):
        return model, sorted(keys)
    for index, layer in enumerate(model.layers):
        keys |= correct_attention(layer, index, kind, settings)
        keys |= correct_feed_forward(layer, kind, settings)
    if correct_windows(model, kind, settings):
        keys.add("sliding_window")
    if rope := correct_rope(model.layers, kind, settings):
        keys.add("rope_parameters")
        if rope.kind == "longrope":
            extend(model, RereadsText)
            model.long_rope = rope
    return model, sorted(keys)
