"""Corrections to the two ends of a model: its embeddings and its head."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask

from ..layers import extend
from ..stock import Config, language_kind

ALWAYS_TIED = ("gemma", "gemma2", "gpt2")


class StatedHead(nn.Module):
    """Mixin for a whole model whose head has the weights and the cap that the config states."""

    def __call__(self, inputs: mx.array, cache: Any = None, **kwargs: Any) -> mx.array:
        body = self.model
        head = self.get("lm_head") or body.get("lm_head") or body.embed_tokens.as_linear
        logits = head(body(inputs, cache, **kwargs))
        return self.cap * mx.tanh(logits / self.cap) if self.cap else logits


def correct_head(model: nn.Module, config: Config) -> set[str]:
    if "language_model" in model:  # transformers' wrapper of Gemma 3 applies no cap
        return set()
    keys, kind, cap = set(), language_kind(config), None
    if kind in ALWAYS_TIED and config.get("tie_word_embeddings") is False:
        owner = model.model if kind == "gpt2" else model  # its `sanitize` puts every name there
        rows, width = model.model["wte" if kind == "gpt2" else "embed_tokens"].weight.shape
        owner.lm_head = nn.Linear(width, rows, bias=False)
        keys.add("tie_word_embeddings")
    if kind == "gemma2":
        cap = model.final_logit_softcapping
    elif kind == "gemma3":
        cap = config.get("final_logit_softcapping")
    if (kind == "gemma2" and not cap) or (kind == "gemma3" and cap):
        keys.add("final_logit_softcapping")
    if keys:
        extend(model, StatedHead)
        model.cap = cap
    return keys


class _ScaledTiedHead(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        return super().__call__(*args, **kwargs) * self.args.dim_model_base / self.args.hidden_size


def correct_tied_scale(model: nn.Module, config: Config) -> set[str]:
    """mlx-lm scales MiniCPM3's logits only if the head has weights of its own."""
    if not model.args.tie_word_embeddings or model.args.dim_model_base == model.args.hidden_size:
        return set()
    extend(model, _ScaledTiedHead)
    return {"dim_model_base"}


class _ExactEmbeddingScale(nn.Module):
    def __call__(
        self, inputs: mx.array, cache: Any = None, input_embeddings: Any = None
    ) -> mx.array:
        x = self.embed_tokens(inputs) if input_embeddings is None else input_embeddings
        return super().__call__(inputs, cache, x if x.dtype == mx.bfloat16 else x * self.lost)


def correct_embedding_scale(model: nn.Module, config: Config) -> set[str]:
    """mlx-lm rounds Gemma 3's scale to bfloat16 in every dtype."""
    body = model.get("language_model", model).model
    extend(body, _ExactEmbeddingScale)
    scale = body.args.hidden_size**0.5
    body.lost = scale / mx.array(scale, mx.bfloat16).item()
    return {"rounding"}


class _PositionsByRow(nn.Module):
    def __call__(self, inputs: mx.array, cache: Any = None) -> mx.array:
        cache = cache or [None] * len(self.h)
        starts = mx.array(0 if cache[0] is None else cache[0].offset).reshape(-1, 1)
        x = self.wte(inputs) + self.wpe(mx.maximum(starts + mx.arange(inputs.shape[1]), 0))
        mask = create_attention_mask(x, cache[0])
        for layer, own in zip(self.h, cache, strict=True):
            x = layer(x, mask, cache=own)
        return self.ln_f(x)


def correct_batch_positions(model: nn.Module, config: Config) -> set[str]:
    """mlx-lm's GPTBigCode takes one position for all the rows of a batch."""
    extend(model.transformer, _PositionsByRow)
    return {"batches"}
