"""The settings of attention that mlx-lm leaves out: windows, scales, biases and the head size."""
# ruff: noqa: SIM905  (lists of names are shorter as strings)

import inspect
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask, scaled_dot_product_attention
from mlx_lm.models.cache import RotatingKVCache

from .layers import extend

# In transformers, these give `sliding_window` to every layer, and these to the layers that
# `layer_types` names.
WINDOW_EVERYWHERE = ("ministral3 mistral mixtral phi3 phimoe qwen3_moe starcoder2").split()
WINDOW_BY_LAYER = ("dots1 gemma2 gemma3 qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 smollm3").split()
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "query_key_value", "dense")
WITH_ATTENTION_BIAS = (
    "afmoe apertus dots1 gemma gemma2 gemma3 gemma4 gemma4_unified gpt_neox gpt_oss mellum "
    "qwen3 qwen3_moe qwen3_vl qwen3_vl_moe"
).split()
WITH_HEAD_DIM = ("internlm3", "mixtral", "phi3", "qwen2")


class Windowed(nn.Module):
    """Mixin for attention that sees only the last `window` tokens. Its cache keeps them all."""

    window: int

    def windowed(self, x: mx.array, mask: Any, cache: Any) -> Any:
        offset = 0 if cache is None else cache.offset
        if (offset if isinstance(offset, int) else cache.size()) + x.shape[1] <= self.window:
            return mask
        return create_attention_mask(x, cache, window_size=self.window, return_array=True)

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self.argument_names, args, strict=False)) | kwargs
        mask = self.windowed(x, given.get("mask"), given.get("cache"))
        return super().__call__(x, **given | {"mask": mask})


def correct_windows(model: nn.Module, kind: str, settings: dict[str, Any]) -> bool:
    """True if a layer lacked a window that a text within the context limit can fill."""
    window, layer_types = settings.get("sliding_window"), settings.get("layer_types")
    if not window or kind not in (*WINDOW_EVERYWHERE, *WINDOW_BY_LAYER):
        return False
    if kind.startswith("qwen") and not settings.get("use_sliding_window"):
        return False
    # Mistral with `layer_types` is what transformers calls Ministral.
    if kind in WINDOW_EVERYWHERE and not (kind == "mistral" and layer_types):
        layer_types = ["sliding_attention"] * len(model.layers)
    owner = model.get("language_model", model)
    caches = owner.make_cache() if hasattr(owner, "make_cache") else [None] * len(model.layers)
    lacking = [
        layer.self_attn
        for layer, layer_type, cache in zip(model.layers, layer_types or (), caches, strict=False)
        if layer_type == "sliding_attention" and not isinstance(cache, RotatingKVCache)
    ]
    for attention in lacking:
        names = tuple(inspect.signature(attention.__call__).parameters)[1:]
        extend(attention, Windowed)
        vars(attention).update(window=window, argument_names=names)
    return bool(lacking) and window < (settings.get("max_position_embeddings") or float("inf"))


class _Uncapped(nn.Module):
    """Mixin for Gemma 2's attention, which in mlx-lm always caps its scores."""

    def __call__(self, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        q, k, v = (
            mx.unflatten(self[name](x), -1, (-1, self.head_dim)).swapaxes(1, 2)
            for name in _PROJECTIONS[:3]
        )
        offset = 0 if cache is None else cache.offset
        q, k = self.rope(q, offset=offset), self.rope(k, offset=offset)
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        y = scaled_dot_product_attention(q, k, v, cache=cache, scale=self.scale, mask=mask)
        return self.o_proj(y.swapaxes(1, 2).flatten(-2))


def _resize_heads(attention: nn.Module, size: int, settings: dict[str, Any]) -> bool:
    width, old = settings["hidden_size"], settings["hidden_size"] // settings["num_attention_heads"]
    if size == old:
        return False
    for name in {"q_proj", "k_proj", "v_proj", "qkv_proj"} & attention.keys():
        rows = len(attention[name].weight) // old * size
        attention[name] = nn.Linear(width, rows, bias="bias" in attention[name])
    attention.o_proj = nn.Linear(
        settings["num_attention_heads"] * size, width, bias="bias" in attention.o_proj
    )
    attention.head_dim, attention.scale = size, size**-0.5
    share = settings.get("partial_rotary_factor", 1) if "qkv_proj" in attention else 1
    attention.rope = nn.RoPE(int(size * share), base=settings["rope_theta"])
    return True


def _set_biases(attention: nn.Module, wanted: bool) -> bool:
    wrong = [m for name, m in attention.items() if name in _PROJECTIONS and ("bias" in m) != wanted]
    for linear in wrong:
        if wanted:
            linear.bias = mx.zeros(linear.weight.shape[:1])
        else:
            del linear["bias"]
    return bool(wrong)


def correct_attention(
    layer: nn.Module, index: int, kind: str, settings: dict[str, Any]
) -> set[str]:
    """Returns the keys that mlx-lm had ignored."""
    attention, keys = layer.get("self_attn") or layer.get("attention") or layer.get("attn"), set()
    size, biased = settings.get("head_dim"), settings.get("attention_bias")
    if kind in WITH_HEAD_DIM and size and _resize_heads(attention, size, settings):
        keys.add("head_dim")
    if kind in WITH_ATTENTION_BIAS and biased is not None and _set_biases(attention, bool(biased)):
        keys.add("attention_bias")
    if kind == "gemma2" and attention.attn_logit_softcapping is None:
        extend(attention, _Uncapped)
        keys.add("attn_logit_softcapping")
    if kind in ("gpt2", "gpt_bigcode") and not settings.get("scale_attn_weights", True):
        attention.scale = 1.0
        keys.add("scale_attn_weights")
    if kind == "falcon_h1" and settings.get("key_multiplier", 1) != 1:
        attention.scale *= settings["key_multiplier"]
        keys.add("key_multiplier")
    if kind == "gpt2" and settings.get("scale_attn_by_inverse_layer_idx"):
        attention.scale /= index + 1
        keys.add("scale_attn_by_inverse_layer_idx")
    return keys
