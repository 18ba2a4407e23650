"""KL from the original, of this package's conversions and of `mlx_lm.convert -q` at the same bits.

A recipe is `convert`'s arguments: `bits=3`, `effort=fast,rotation=fused` or `quantize=false`.
Outputs are kept in the work folder, and one that is there is not made again.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np

from measuring import Row, report
from mlx_hadamard import convert, kernels
from mlx_hadamard.evaluate.perplexity import open_pair, read_windows
from mlx_hadamard.models.files import weight_files
from mlx_hadamard.models.loading import Checkpoint


def settings_of(recipe: str) -> dict[str, Any]:
    settings = dict(pair.split("=") for pair in recipe.split(","))
    for key, value in settings.items():
        with contextlib.suppress(ValueError):
            settings[key] = json.loads(value)
    return settings


def ours(model: str, recipe: str, work: Path) -> tuple[Path, float | None]:
    if (folder := work / recipe).exists():
        return folder, None
    return folder, convert(model, folder, **settings_of(recipe)).seconds


def stock(model: str, recipe: str, work: Path) -> Path | None:
    settings = settings_of(recipe)
    if not settings.get("quantize", True):
        return None
    mode, bits = settings.get("mode", "affine"), settings.get("bits")
    if not (folder := work / f"stock-{mode}-{bits or 4}").exists():
        source = str(Checkpoint.open(model).folder)
        with contextlib.redirect_stdout(sys.stderr):
            mlx_lm.convert(source, str(folder), quantize=True, q_bits=bits, q_mode=mode)
    return folder


@kernels.recycling_buffers(1 << 30)
def scores(model: str, folders: list[Path], windows: np.ndarray) -> dict[Path, Row]:
    """As `perplexity --reference` computes them, with the original run once for all."""
    original, others = (
        Checkpoint.open(model).model(),
        {f: Checkpoint.open(f).model() for f in folders},
    )
    sums = {folder: np.zeros(2) for folder in folders}
    for window in windows:
        inputs, targets = mx.array(window[None, :-1]), mx.array(window[1:])
        wanted = original(inputs)[0]
        for folder, other in others.items():
            logits = other(inputs)[0]
            values = kernels.divergence(wanted, logits)[0], kernels.cross_entropy(logits, targets)
            sums[folder] += [
                np.mean(x, dtype=np.float64) / len(windows) for x in map(np.array, values)
            ]
    sizes = {
        folder: sum(path.stat().st_size for path in weight_files(folder)) for folder in folders
    }
    return {
        f: {"kl": kl, "perplexity": np.exp(loss), "bytes": sizes[f]}
        for f, (kl, loss) in sums.items()
    }


def rows(model: str, recipes: list[str], text: Path, count: int, work: Path) -> Iterator[Row]:
    made = {recipe: ours(model, recipe, work) for recipe in recipes}
    peers = {recipe: stock(model, recipe, work) for recipe in recipes}
    windows = read_windows(*open_pair(model, None, False), text, None, 1024, count, True)
    folders = {*(folder for folder, _ in made.values()), *filter(None, peers.values())}
    found = scores(model, sorted(folders), windows)
    for recipe, (folder, seconds) in made.items():
        row = {"model": model, "recipe": recipe, "seconds": seconds, **found[folder]}
        if peer := found.get(peers[recipe]):
            row |= {f"stock_{key}": value for key, value in peer.items()}
            row |= {f"{key}_ratio": row[key] / peer[key] for key in ("kl", "bytes")}
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument(
        "--text", type=Path, required=True, help="wiki.test.raw, for the figures in the docs"
    )
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=16, help="of 1024 tokens")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    work = args.work / Path(args.model).name
    work.mkdir(parents=True, exist_ok=True)
    report(rows(args.model, args.recipes, args.text, args.windows, work), args.json)


if __name__ == "__main__":
    main()
