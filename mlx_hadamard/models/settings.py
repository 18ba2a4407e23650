"""Looks things up in a model's config."""

from ..model_file.model import CONFIG_KEY, MODEL_TYPE
from ..model_file.stock import Config as Config
from ..model_file.stock import text_config as text_config

CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")


def base_config(config: Config) -> Config:
    """The config of the architecture underneath, if the checkpoint is rotated."""
    if config["model_type"] != MODEL_TYPE:
        return config
    return config | {"model_type": config[CONFIG_KEY]["base_model_type"], "model_file": None}


def context_limit(config: Config) -> int | None:
    settings = text_config(config)
    return next((settings[key] for key in CONTEXT_KEYS if settings.get(key)), None)
