"""Finds the adapter in a model's folder, its base, and the tokenizer that the two have."""

import filecmp
import os
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ..files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHT_FILES,
    folder_files,
    is_hub_name,
    is_template,
    is_tokenizer_file,
    is_vocabulary,
    locate,
)
from .settings import Settings, has_adapter, read_settings


@dataclass(frozen=True)
class Adapter:
    folder: Path
    settings: Settings

    @property
    def files(self) -> list[Path]:
        return [self.folder / ADAPTER_CONFIG, self.folder / ADAPTER_WEIGHTS]


def find_adapter(folder: Path) -> Adapter | None:
    return Adapter(folder, read_settings(folder)) if has_adapter(folder) else None


def named_base(adapter: Adapter, model: str | os.PathLike[str]) -> str | None:
    """None if the base is the weights beside the adapter. `model` is what the user gave.

    As in transformers, a repository on the hub gets the base that it names, even if it has weights:
    those often hold the adapter already.
    """
    name, folder = adapter.settings.base_model_name_or_path or "", adapter.folder
    has_weights = any(folder.glob(WEIGHT_FILES)) or any(folder.glob("pytorch_model*.bin"))
    from_hub = not Path(model).expanduser().exists()
    if has_weights and not (from_hub and is_hub_name(name) and name != os.fspath(model)):
        return None
    if not is_hub_name(name) and not os.path.isdir(name):  # noqa: PTH112, Path("") is a folder
        raise InputError(
            f"The base of the adapter in {model} is {name!r}, which is neither a folder here nor "
            f"a hub name. Set base_model_name_or_path in its {ADAPTER_CONFIG}."
        )
    return name


def locate_base(adapter: Adapter, model: str | os.PathLike[str], with_code: bool) -> Path:
    if (name := named_base(adapter, model)) is None:
        return adapter.folder
    try:
        folder = locate(name, adapter.settings.revision, with_code)
    except InputError as error:
        raise InputError(f"The adapter in {model} needs its base. {error}") from None
    other = folder / ADAPTER_WEIGHTS
    if has_adapter(folder) and not (other.is_file() and filecmp.cmp(other, adapter.files[1])):
        raise InputError(
            f"The base of the adapter in {model}, {name}, has another adapter of its own. "
            "Merge that one with PEFT, or name a base without one."
        )
    return folder


def joined_files(base: Path, adapter: Path) -> dict[str, Path]:
    """The adapter's files go before the base's. No part of a replaced tokenizer is left."""
    theirs, own = folder_files(base), folder_files(adapter)
    own.pop("config.json", None)  # trainers save one that describes their own packing of the base
    if any(map(is_vocabulary, own)):
        theirs = {name: path for name, path in theirs.items() if not is_tokenizer_file(name)}
    elif any(map(is_template, own)):
        theirs = {name: path for name, path in theirs.items() if not is_template(name)}
    return theirs | own
