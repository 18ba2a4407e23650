"""RoPE of every type, as transformers computes it.

The types are from "YaRN" (Peng et al., 2023), "LongRoPE" (Ding et al., 2024) and Llama 3.
"""

import math
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import rope_utils

from ..stock import Config, language_kind, text_config

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
WITH_ROPE_INTERLEAVE = ("deepseek_v3", "glm4_moe_lite", "glm_moe_dsa", "mistral4", "youtu")
# For each row, whether it takes LongRoPE's long factors. Padding hides that from the offsets.
long_rows: ContextVar[list[bool] | None] = ContextVar("long_rows", default=None)


def rope_of_layer(settings: dict[str, Any], index: int) -> dict[str, Any]:
    """One decoder layer's RoPE settings. As in transformers, `rope_scaling` comes first."""
    rope, scaling = settings.get("rope_parameters") or {}, settings.get("rope_scaling") or {}
    layer_types = settings.get("layer_types") or []
    if any(isinstance(value, dict) for value in rope.values()):
        layer_type = layer_types[index] if index < len(layer_types) else None
        rope = (rope.get(layer_type) or {}) | (scaling if layer_type == "full_attention" else {})
        rope.pop("truncate", None)  # transformers does not look for it in a layer type's settings
    elif scaling:
        rope = {"rope_theta": rope.get("rope_theta", settings.get("rope_theta"))} | scaling
    return rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}


def _yarn_share(pair: int, dims: int, rope: dict[str, Any], trained: int) -> float:
    """From 0 for a pair of channels that keeps its speed, to 1 for one that is slowed in full."""
    low, high = (
        dims * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(rope["rope_theta"]))
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dims - 1)
    return min(max((pair - low) / (high - low or 0.001), 0), 1)


def _llama3_share(speed: float, rope: dict[str, Any], trained: int) -> float:
    low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
    turns = trained * speed / (2 * math.pi)
    return 1.0 if turns <= low else 0.0 if turns >= high else (high - turns) / (high - low)


class ExactRope:
    """Stands in for one of mlx-lm's RoPE modules. It holds no parameters, so it is no module."""

    def __init__(self, dims: int, traditional: bool, rope: dict[str, Any], context: int) -> None:
        self.dims, self.traditional, self.rope, self.context = dims, traditional, rope, context
        self.kind = rope["rope_type"]
        self.trained = rope.get("original_max_position_embeddings") or context
        scaled_to = context / self.trained if self.kind in ("yarn", "longrope") else 1.0
        self.factor = rope.get("factor") or scaled_to
        # Beyond this many tokens the frequencies change.
        self.steady_up_to = {"longrope": self.trained, "dynamic": context}.get(self.kind, math.inf)
        self._periods = self.periods(self.frequencies(1))
        if self.kind == "longrope" and rope["short_factor"] == rope["long_factor"]:
            self.steady_up_to = math.inf
        elif self.kind == "longrope":
            self._long_periods = self.periods(self.frequencies(self.trained + 1))

    def frequencies(self, length: int) -> list[float]:
        """Radians per position for each pair of channels, in a text of `length` tokens."""
        rope, dims, base, factor = self.rope, self.dims, self.rope["rope_theta"], self.factor
        if self.kind == "dynamic":
            base *= (factor * max(length / self.context, 1) - factor + 1) ** (dims / (dims - 2))
        plain = [base ** (-2 * pair / dims) for pair in range(dims // 2)]
        if self.kind == "longrope":
            factors = rope["long_factor" if length > self.trained else "short_factor"]
            return [speed / each for speed, each in zip(plain, factors, strict=True)]
        if self.kind == "proportional":
            turning = int(rope.get("partial_rotary_factor", 1.0) * dims // 2)
            return [speed / factor * (pair < turning) for pair, speed in enumerate(plain)]
        if self.kind == "yarn":
            shares = [_yarn_share(pair, dims, rope, self.trained) for pair in range(dims // 2)]
        elif self.kind == "llama3":
            shares = [_llama3_share(speed, rope, self.trained) for speed in plain]
        else:
            shares = [self.kind == "linear"] * len(plain)
        return [x * (1 - share + share / factor) for x, share in zip(plain, shares, strict=True)]

    def magnitude(self) -> float:
        """What the rotated channels are multiplied by."""
        rope, growth = self.rope, math.log(max(self.factor, 1))
        if self.kind not in ("yarn", "longrope"):
            return 1.0
        if rope.get("attention_factor") is not None:
            return rope["attention_factor"]
        if self.kind == "longrope":
            return rope.get("short_mscale") or math.sqrt(1 + growth / math.log(self.trained))
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            return (1 + 0.1 * rope["mscale"] * growth) / (1 + 0.1 * rope["mscale_all_dim"] * growth)
        return 1 + 0.1 * growth

    @staticmethod
    def periods(frequencies: list[float]) -> mx.array:
        """What `mx.fast.rope` calls `freqs`."""
        return mx.array([1 / speed if speed else math.inf for speed in frequencies])

    def turned(self, x: mx.array, offset: int | mx.array, periods: mx.array) -> mx.array:
        settings: dict[str, Any] = {"traditional": self.traditional, "base": None, "scale": 1.0}
        return mx.fast.rope(x, self.dims, offset=offset, freqs=periods, **settings)

    def _at_length(self, x: mx.array, offset: int | mx.array, length: int) -> mx.array:
        periods = self._periods
        if length > self.steady_up_to:
            long = self.kind == "longrope"
            periods = self._long_periods if long else self.periods(self.frequencies(length))
        if (magnitude := self.magnitude()) != 1:
            x = x.at[..., : self.dims].multiply(magnitude)
        return self.turned(x, offset, periods)

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        count = x.shape[-2]
        if self.steady_up_to == math.inf:
            return self._at_length(x, offset, 1)
        stated = long_rows.get() if self.kind == "longrope" else None
        if stated and len(set(stated)) == 1:
            return self._at_length(x, offset, self.trained + 1 if stated[0] else 1)
        if isinstance(offset, int):
            return self._at_length(x, offset, offset + count)
        if self.kind == "longrope":  # each row of a batch has its own length
            long = mx.array(stated) if stated else offset + count > self.trained
            both = (self._at_length(x, offset, length) for length in (self.trained + 1, 1))
            return mx.where(long.reshape(-1, *[1] * (x.ndim - 1)), *both)
        starts: Any = mx.broadcast_to(offset, x.shape[:1]).tolist()
        return mx.concatenate([self(x[row : row + 1], at) for row, at in enumerate(starts)])

    def agrees_with(self, other: nn.Module) -> bool:
        if self.kind == "longrope" and self.steady_up_to < math.inf:
            return False  # mlx-lm takes the long factors at every length
        if self.kind == "dynamic" or "Dynamic" in type(other).__name__:
            theirs = [
                getattr(other, x, None) for x in ("max_position_embeddings", "base", "factor")
            ]
            return theirs == [self.context, self.rope["rope_theta"], self.factor]
        ones = mx.ones((1, 1, 1, max(self.dims, getattr(other, "dims", 0))))
        return all(
            mx.allclose(self(ones, at), other(ones, offset=at), atol=2e-6 * (at + 5))
            for at in (1, 1000)
        )


def _layout(stock: Any, kind: str, settings: dict[str, Any]) -> tuple[int, bool] | None:
    """How many channels turn, and whether neighbours pair up. None for a RoPE of its own kind."""
    if kind == "deepseek_v2" and stock is not None:
        return settings["qk_rope_head_dim"], True
    if type(stock) is not nn.RoPE and type(stock).__module__ != rope_utils.__name__:
        return None
    dims = getattr(stock, "dims", None) or stock.dim
    if kind == "glm":
        dims = int(dims * rope_of_layer(settings, 0).get("partial_rotary_factor", 1))
    if kind in WITH_ROPE_INTERLEAVE:
        return dims, settings.get("rope_interleave", True)
    return dims, getattr(stock, "traditional", False)


def ropes_of(model: nn.Module) -> list[Any]:
    modules = (module for layer in model.layers for module in layer.modules())
    return [module.rope for module in modules if getattr(module, "rope", None) is not None]


def correct_rope(model: nn.Module, config: Config) -> set[str]:
    """Replace each RoPE that mlx-lm has built wrongly."""
    kind, settings, keys = language_kind(config), text_config(config), set()
    context = settings.get("max_position_embeddings") or settings.get("max_seq_len")
    for index, layer in enumerate(model.layers):
        rope = rope_of_layer(settings, index)
        if not rope.get("rope_theta") or rope["rope_type"] not in ROPE_TYPES:
            continue
        if kind != "phimoe":
            rope.pop("short_mscale", None)  # transformers reads it only there
        elif "short_factor" in rope:
            rope["long_factor"] = rope["short_factor"]  # and there it keeps these at every length
        for module in layer.modules():
            if layout := _layout(module.get("rope"), kind, settings):
                exact = ExactRope(*layout, rope, context or 1)
                agrees = exact.agrees_with(module.rope)
                if not agrees or exact.kind == "dynamic":  # mlx-lm's takes one offset for all rows
                    module.rope = exact
                    keys.add("batches" if agrees else "rope_parameters")
    return keys
