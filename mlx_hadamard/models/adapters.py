"""Loads an adapter that `mlx_lm.lora` wrote. `model_file/adapters.py` says whether it fits."""

import os
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import load_adapters

from ..errors import InputError, some
from ..model_file.adapters import ADAPTER_MARK

_SETTINGS, _WEIGHTS = "adapter_config.json", "adapters.safetensors"


def adapter_folder(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser()
    if missing := [name for name in (_SETTINGS, _WEIGHTS) if not (folder / name).is_file()]:
        raise InputError(
            f"{folder} has no {' and no '.join(missing)}. Give the folder that `mlx_lm.lora` "
            "wrote. An adapter in PEFT's format is given as the model itself."
        )
    return folder


def apply_adapter(model: nn.Module, folder: Path) -> None:
    try:
        stored = set(map(str, mx.load(str(folder / _WEIGHTS))))
        model.check_adapter(folder / _WEIGHTS, list(stored))  # mlx-lm would only name a tensor
        load_adapters(model, folder)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise InputError(f"The adapter in {folder} does not load: {cause}") from None
    # mlx-lm leaves a layer as it was initialized if the file has nothing for it.
    names = {name for name, _ in tree_flatten(model.parameters())}
    low_rank = (name for name in names - stored if name.endswith((".lora_a", ".lora_b")))
    lacking = {name for name in low_rank if not ADAPTER_MARK.search(name)}
    if lacking or not stored:
        raise InputError(
            f"{folder / _WEIGHTS} lacks {some(lacking) or 'tensors'}. It must come from the same "
            f"training as {_SETTINGS}."
        )
    model.eval()  # new layers start in training mode, with their dropout on
    mx.eval(model.parameters())
