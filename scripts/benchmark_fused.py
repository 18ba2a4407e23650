"""Compares `--rotation fused` with `none` on seeded models, as stock mlx-lm loads the results.

The calibration text is the model's own, and the KL is on random tokens. On so small a model one
seed says little, so each row has every seed's ratio, and their geometric mean.
"""

import argparse
import statistics
import tempfile
import warnings
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_model

import seeded
from measuring import Row, report
from mlx_hadamard import convert, kernels

TOKENS = mx.array(np.random.default_rng(0).integers(4, 260, (16, 64)))


def ratio(kind: str, seed: int, scratch: Path) -> float:
    source = seeded.write_model(scratch / "source", seeded.family_config(kind), seed=seed)
    kls = []
    for name, settings in [
        ("exact", dict(rotation="none", quantize=False, calibration_tokens=2)),
        ("fused", dict(rotation="fused")),
        ("none", dict(rotation="none")),
    ]:
        convert(source, scratch / name, effort="fast", **settings)
        logits = load_model(scratch / name)[0](TOKENS).flatten(0, 1)
        if name == "exact":
            exact = logits
        else:
            kls.append(float(kernels.divergence(exact, logits)[0].mean()))
    return kls[0] / kls[1]


def row(kind: str, seeds: int) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        ratios = [ratio(kind, seed, Path(scratch, str(seed))) for seed in range(seeds)]
    mean = statistics.geometric_mean(ratios)
    return {"type": kind, "KL, fused over none": mean, "by seed": [round(x, 2) for x in ratios]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["gemma3_text", "gpt_oss"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    report((row(kind, args.seeds) for kind in args.types), args.json)


if __name__ == "__main__":
    main()
