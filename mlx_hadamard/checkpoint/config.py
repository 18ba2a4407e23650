"""Reads config.json, and spells it so that mlx-lm builds the model that transformers would."""

import json
import math
from pathlib import Path
from typing import Any

from .. import compat
from ..errors import InputError
from ..models.settings import CONTEXT_KEYS, Config, text_config
from .huggingface.rope_keys import older_rope_keys
from .huggingface.settings import for_mlx_lm
from .limits import MAX_JSON_BYTES, check_sizes
from .record import check_records

_ROPE_BASES = ("rope_theta", "rotary_emb_base", "rope_local_base_freq")
# The settings that this package reads itself.
_KINDS: dict[str, Any] = {
    **dict.fromkeys(CONTEXT_KEYS, int),
    **dict.fromkeys(
        ("quantization", "quantization_config", "rope_parameters", "text_config", "hadamard"), dict
    ),
    **dict.fromkeys(("model_file", "hidden_act", "hidden_activation", "activation_function"), str),
    "sliding_window": int | list,
    "eos_token_id": int | list,
}


def as_utf8(path: Path) -> bytes:
    """The bytes of a file. JSON and templates, in any Unicode encoding, become plain UTF-8."""
    data = path.read_bytes()
    if path.suffix not in (".json", ".jinja"):
        return data
    try:
        return data.decode(json.detect_encoding(data)).encode()  # as `json.loads` decodes
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not Unicode text. Save it as UTF-8. ({error})") from None


def read_json(path: Path) -> Config:
    """A JSON object, in any Unicode encoding."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
    data = as_utf8(path)
    try:
        value = compat.decode_tagged_floats(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def _check(settings: Config, path: Path) -> None:
    check_sizes(settings, path)
    for key, kind in _KINDS.items():
        if settings.get(key) is not None and not isinstance(settings[key], kind):
            raise InputError(f"{path}: {key} cannot be {settings[key]!r}.")
    settings = settings | older_rope_keys(settings)
    for key in _ROPE_BASES:
        if isinstance(settings.get(key), float) and not math.isfinite(settings[key]):
            raise InputError(f"{path}: {key} cannot be {settings[key]}.")


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.is_file():
        if (folder / "adapter_config.json").exists():
            raise InputError(
                f"{folder} is a LoRA adapter, but not PEFT's. If it is mlx-lm's, give its model "
                "with --adapter-path, or to convert it, merge the two with `mlx_lm.fuse`."
            )
        if any(folder.glob("*.gguf")):
            raise InputError(f"{folder} holds GGUF. Give the original safetensors model instead.")
        raise InputError(f"{folder} has no config.json. Give a Hugging Face or MLX model's folder.")
    config = read_json(path)
    if not isinstance(config.get("model_type"), str):
        raise InputError(f"{path} names no model_type.")
    try:
        _check(config, path)
        check_records(config, path)
        _check(text_config(config), path)
        config = for_mlx_lm(config)
    except (TypeError, AttributeError, LookupError) as error:
        raise InputError(f"{path} has a malformed or missing setting: {error}.") from None
    return with_stop_tokens(config, folder)


def with_stop_tokens(config: Config, folder: Path) -> Config:
    """Those of the generation config in `folder` go before the model's."""
    path = folder / "generation_config.json"
    if not path.is_file() or (stops := read_json(path).get("eos_token_id")) is None:
        return config
    _check({"eos_token_id": stops}, path)
    return config | {"eos_token_id": stops}
