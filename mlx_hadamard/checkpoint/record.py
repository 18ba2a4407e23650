"""The types of what a config says about its own packing: `hadamard` and `quantization`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from ..errors import InputError
from ..model_file.model import CONFIG_KEY, FORMAT_VERSION, MODEL_TYPE
from ..models.settings import Config
from ..validation import Record, parsed
from .limits import MAX_VOCABULARY

_Count = Annotated[int, Field(gt=0, le=MAX_VOCABULARY)]
_Run = Annotated[list[PositiveInt], Field(min_length=3, max_length=3)]


class _Versioned(Record):
    format_version: int


class _HotRows(Record):
    rows: _Count
    group_size: _Count


class _Layer(Record):
    path: str


class _Module(_Layer):
    block: int
    shares: str = ""
    centred: bool = False
    hot: _HotRows | None = None


class _Activations(Record):
    bits: int
    group_size: int
    mode: str
    paths: list[str]


class _Trellis(_Layer):
    rows: int
    group_size: int
    runs: list[_Run]
    mixed: bool
    reordered: bool


class _Hadamard(Record):
    base_model_type: str
    source_model_type: str = ""
    written_by: str = ""
    rotation: Literal["online", "fused", "none"]
    modules: list[_Layer]
    folded: list[str] = []
    activations: list[_Activations] = []
    trellis: list[_Layer] = []


class _Packing(Record):
    bits: _Count = 4
    group_size: _Count = 64
    mode: str = "affine"


def _check_hadamard(config: Config, path: Path) -> None:
    where = f"{path}: {CONFIG_KEY}"
    version = parsed(_Versioned, config[CONFIG_KEY], where).format_version
    if not 1 <= version <= FORMAT_VERSION:  # first, since another version may have other keys
        raise InputError(
            f"{where}.format_version: the checkpoint has format version {version}, and this "
            f"reader knows 1 to {FORMAT_VERSION}. Upgrade mlx-hadamard."
        )
    record = parsed(_Hadamard, config[CONFIG_KEY], where)
    for key, kind in ("modules", _Module), ("trellis", _Trellis):
        for entry in config[CONFIG_KEY].get(key, ()):
            parsed(kind, entry, f"{where}.{key}[{entry['path']}]")
    if record.base_model_type == MODEL_TYPE:
        raise InputError(f"{where}.base_model_type cannot be {MODEL_TYPE!r}.")
    if config["model_type"] != MODEL_TYPE and (record.modules or record.activations):
        raise InputError(f"{where} lists layers, so model_type must be {MODEL_TYPE!r}.")


def check_records(config: Config, path: Path) -> None:
    if CONFIG_KEY in config:
        _check_hadamard(config, path)
    elif config["model_type"] == MODEL_TYPE:
        raise InputError(f"{path}: {CONFIG_KEY} is missing.")
    quantization = config.get("quantization") or {}
    parsed(_Packing, quantization, f"{path}: quantization")
    for key, entry in quantization.items():
        is_layer = "." in key or key == "lm_head" or isinstance(entry, dict)
        if is_layer and not isinstance(entry, bool):
            parsed(_Packing, entry, f"{path}: quantization.{key}")
