"""Writes a seeded bfloat16 source of a real shape, without ever holding it."""

import itertools
import json
import os
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np

from scripts.shapes import Config, Weights, dense_weights
from tests.support import seeded

_VALUES_AT_ONCE = 1 << 24


def _as_published(weights: Weights, kind: str) -> Weights:
    """Experts are published one by one, or as stacks with gate and up joined."""
    for name in [name for name in weights if ".switch_" in name and name.endswith(".weight")]:
        if kind == "qwen3_moe":
            each = enumerate(weights.pop(name))
            weights |= {name.replace("switch_mlp", f"experts.{i}"): x for i, x in each}
        elif name.endswith("down_proj.weight"):
            own = name.removesuffix("down_proj.weight")
            experts = re.sub(r"(experts\.)?switch_\w+", "experts", own)
            gate, up, down = (weights.pop(f"{own}{x}_proj.weight") for x in ("gate", "up", "down"))
            weights[f"{experts}gate_up_proj"] = mx.concatenate([gate, up], axis=1)
            weights[f"{experts}down_proj"] = down
    return weights


def _bits(x: mx.array) -> np.ndarray:
    return np.array(x.astype(mx.bfloat16).view(mx.uint16))


def write_source(folder: Path, config: Config, headers_only: bool = False) -> None:
    """Matrices are drawn by NumPy on every core. MLX would take minutes to draw and save them.

    With `headers_only`, the weights are a hole in the file, which is enough for a dry run.
    """
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    seeded.write_tokenizer(folder)
    weights = _as_published(dense_weights(config), config["model_type"])  # all lazy
    ends = list(itertools.accumulate(x.nbytes for x in weights.values()))
    spans = dict(zip(weights, itertools.pairwise([0, *ends]), strict=True))
    entries = {
        name: {"dtype": "BF16", "shape": x.shape, "data_offsets": spans[name]}
        for name, x in weights.items()
    }
    header = json.dumps(entries).encode()
    header = len(header).to_bytes(8, "little") + header
    normal = mx.random.normal((256,))
    normal = (normal - normal.mean()) / normal.std()
    levels = {n: _bits(normal / n**0.5) for n in {x.shape[-1] for x in weights.values()}}

    def draw(name: str, size: int, width: int, start: int) -> None:
        rng = np.random.default_rng([zlib.crc32(name.encode()), start])
        values = levels[width][rng.integers(0, 256, min(size - start, _VALUES_AT_ONCE), np.uint8)]
        os.pwrite(file.fileno(), values.data, len(header) + spans[name][0] + 2 * start)

    with (folder / "model.safetensors").open("wb") as file, ThreadPoolExecutor() as pool:
        os.pwrite(file.fileno(), header, 0)
        file.truncate(len(header) + ends[-1])
        if headers_only:
            return
        drawn = []
        for name, x in weights.items():
            if x.ndim < 2:
                os.pwrite(file.fileno(), _bits(x).data, len(header) + spans[name][0])
            else:
                starts = range(0, x.size, _VALUES_AT_ONCE)
                drawn += [pool.submit(draw, name, x.size, x.shape[-1], at) for at in starts]
        for each in drawn:
            each.result()
