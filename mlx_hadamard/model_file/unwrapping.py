"""Reads a vision or audio model that mlx-lm lacks as the language model inside it."""

import re
from collections.abc import Callable
from typing import Any

import mlx.nn as nn

from .layers import extend

# mlx-vlm has these without the usual `model` level, and a checkpoint has mlx-vlm's names.
FLAT_WRAPPERS = ("idefics3", "smolvlm")
_INSIDE_WRAPPER = re.compile(
    r"(?:model\.)?(?:language_model|text_model)\.(?:model\.)*|(?=lm_head\b)"
    r"|model\.(?=(?:embed_tokens|layers|norm)\b)"
)
_STATED_OUTSIDE = (
    *("quantization", "quantization_config", "eos_token_id", "tie_word_embeddings"),
    *("dtype", "torch_dtype", "model_file"),
)


def unwrapped_name(name: str) -> str | None:
    """A layer's or a tensor's name in the language model alone. None if it lies outside."""
    if not (found := _INSIDE_WRAPPER.match(name)):
        return None
    rest = name[found.end() :]
    return rest if rest.startswith("lm_head") else f"model.{rest}"


def unwrapped_weights(weights: dict[str, Any]) -> dict[str, Any]:
    return {new: x for name, x in weights.items() if (new := unwrapped_name(name))}


def with_paths(config: dict[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    """The config with another name for each layer that it lists."""

    def record(fields: dict[str, Any]) -> dict[str, Any]:
        single = {key: rename(fields[key]) for key in ("path", "shares") if key in fields}
        several = {"paths": list(map(rename, fields["paths"]))} if "paths" in fields else {}
        return fields | single | several

    changed = dict(config)
    for key in "quantization", "quantization_config":
        if settings := config.get(key):
            changed[key] = {rename(k) if isinstance(x, dict) else k: x for k, x in settings.items()}
    if recipe := config.get("hadamard"):
        lists = {"modules", "trellis", "activations"} & recipe.keys()
        changed["hadamard"] = recipe | {key: list(map(record, recipe[key])) for key in lists}
    return changed


def unwrapped_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config that the language model would have by itself. A rotated one stays rotated."""
    inner = {key: x for key, x in config["text_config"].items() if key != "architectures"}
    alone = inner | {key: config[key] for key in _STATED_OUTSIDE if config.get(key) is not None}
    if recipe := config.get("hadamard"):
        alone["hadamard"] = recipe | {"base_model_type": inner["model_type"]}
        alone["model_type"] = config["model_type"] if "model_file" in alone else inner["model_type"]
    return with_paths(alone, lambda path: unwrapped_name(path) or path)


class _Unwrapping(nn.Module):
    def sanitize(self, weights: dict[str, Any]) -> dict[str, Any]:
        return super().sanitize(unwrapped_weights(weights))


def taking_wrapped_weights(model: nn.Module) -> nn.Module:
    extend(model, _Unwrapping)
    return model
