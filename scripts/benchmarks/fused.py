"""Compares `--rotation fused` with `none` on seeded models, as stock mlx-lm loads the results.

The calibration text is the model's own. The KL is on other text of its own, and on random tokens.
On so small a model one seed says little, so a row has every seed's ratio, and their geometric mean.
"""

import argparse
import statistics
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from mlx_hadamard import convert, kernels, load
from scripts.measuring import Row, report
from tests.support import seeded

TOKENS = mx.array(np.random.default_rng(0).integers(4, 260, (16, 64)))


def own_text(model: nn.Module) -> mx.array:
    tokens, cache = [TOKENS[:, :1]], make_prompt_cache(model)
    for key in mx.random.split(mx.random.key(0), 255):
        tokens.append(mx.random.categorical(model(tokens[-1], cache=cache), key=key))
    return mx.concatenate(tokens, axis=1)


def ratios(kind: str, seed: int, effort: str, scratch: Path) -> np.ndarray:
    source = seeded.write_model(scratch / "source", seeded.family_config(kind), seed=seed)
    convert(source, scratch / "exact", rotation="none", quantize=False, calibration_tokens=2)
    texts, exact = [own_text(load(source)[0]), TOKENS], load_model(scratch / "exact")[0]
    kls = []
    for rotation in "fused", "none":
        convert(source, scratch / rotation, effort=effort, rotation=rotation)
        models = exact, load_model(scratch / rotation)[0]
        pairs = ([model(text).flatten(0, 1) for model in models] for text in texts)
        kls.append([float(kernels.divergence(*pair)[0].mean()) for pair in pairs])
    return np.divide(*kls)


def rows(kinds: list[str], seeds: int, effort: str) -> Iterator[Row]:
    for kind in kinds:
        with tempfile.TemporaryDirectory() as scratch:
            found = [ratios(kind, seed, effort, Path(scratch, str(seed))) for seed in range(seeds)]
        for text, each in zip(("own", "random"), np.transpose(found), strict=True):
            row = {"type": kind, "text": text, "fused over none": statistics.geometric_mean(each)}
            yield row | {"by seed": each.round(2).tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["gemma3_text", "gpt_oss"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    report(rows(args.types, args.seeds, args.effort), args.json)


if __name__ == "__main__":
    main()
