"""PEFT adapters with seeded values, from the layouts that `checks/adapters.py --record` saved."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from .sources import SOURCES, Source

RECORD = Path(__file__).parents[2] / "fixtures/peft.json"
PREFIX = "base_model.model."
# For each tensor, a seed and then its shape. A negative seed gives the transpose of its opposite.
Layout = dict[str, list[int]]


def write_base(name: str, folder: Path) -> Path:
    """`name` is that of a family or of a source."""
    return (SOURCES.get(name) or Source(name)).write(folder)


def values(name: str, seed: int, *shape: int) -> np.ndarray:
    if seed < 0:
        return values(name, -seed, *shape[::-1]).T.copy()
    noise = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return 1 + 0.2 * noise if "magnitude" in name or "norm" in name else 0.05 * noise


def write_adapter(folder: Path, base: Path | str, settings: dict[str, Any], layout: Layout) -> Path:
    folder.mkdir(exist_ok=True)
    stated = {"peft_type": "LORA", "base_model_name_or_path": str(base)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(stated))
    tensors = {PREFIX + name: values(name, *entry) for name, entry in layout.items()}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder
