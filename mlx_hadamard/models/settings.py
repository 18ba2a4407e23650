"""Looks things up in a model's config."""

from typing import Any

from ..portable.model import CONFIG_KEY, MODEL_TYPE

Config = dict[str, Any]

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")


def text_config(config: Config) -> Config:
    """The language model's part of a config, which may also describe a vision tower."""
    return config.get("text_config") or config


def base_config(config: Config) -> Config:
    """The config of the architecture underneath, if the checkpoint is rotated."""
    if config["model_type"] != MODEL_TYPE:
        return config
    return config | {"model_type": config[CONFIG_KEY]["base_model_type"], "model_file": None}


def context_limit(config: Config) -> int | None:
    settings = text_config(config)
    return next((settings[key] for key in CONTEXT_KEYS if settings.get(key)), None)
