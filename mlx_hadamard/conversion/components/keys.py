"""Makes a config describe just the parts that the folder holds."""

import re

from ...model_file.model import CONFIG_KEY, MODEL_TYPE
from ...model_file.unwrapping import with_paths
from ...models.settings import Config
from ...models.wrappers import wrapped_name
from ..source.opening import Source

_TOWER_CONFIGS = ("vision_config", "audio_config")
_TOWER_KEYS = re.compile(
    r"vision|visual|image|video|audio|projector|^mm_|^[be]o[ia]_token|^spatial_merge_size$"
)


def without_dropped_parts(config: Config, source: Source) -> Config:
    """LM Studio sends a config with `vision_config` to mlx-vlm, which then needs the tower."""
    if source.components.wrapper is None and any(key in config for key in _TOWER_CONFIGS):
        config = {key: x for key, x in config.items() if not _TOWER_KEYS.search(key)}
    if source.components.mtp:
        return config

    def without_mtp(settings: Config) -> Config:
        kept = {key: x for key, x in settings.items() if not key.startswith("mtp_")}
        count = "num_nextn_predict_layers"  # its default is not 0
        return kept | ({count: 0} if kept.get(count) else {})

    inner = {"text_config": without_mtp(config["text_config"])} if "text_config" in config else {}
    return without_mtp(config) | inner


def wrapped(config: Config, outer: Config) -> Config:
    """A language model's config, put back inside that of the wrapper that it came from."""
    kind, recipe = outer["model_type"], config[CONFIG_KEY]
    inner = with_paths(config, lambda path: wrapped_name(kind, path))
    moved = ("quantization", "quantization_config", "model_file", CONFIG_KEY)
    shared = {key: inner[key] for key in ("tie_word_embeddings", "eos_token_id") if key in inner}
    whole = outer | shared | {key: inner.pop(key) for key in moved if key in inner}
    whole[CONFIG_KEY] = whole[CONFIG_KEY] | {"base_model_type": kind}
    return whole | {
        "model_type": MODEL_TYPE if inner["model_type"] == MODEL_TYPE else kind,
        "text_config": inner | {"model_type": recipe["base_model_type"]},
    }
