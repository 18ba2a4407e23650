"""Converts a small seeded model of every type in mlx-lm that a generic config can build.

For each it checks that rotation alone leaves the logits unchanged, in one pass, in cached
decoding and in a batch, in this package and through the model file, and that 4 bits converts
and stays close.
"""

import argparse
import multiprocessing
import pkgutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx_lm.models
import mlx_lm.utils
import numpy as np
import transformers

from mlx_hadamard import convert, load
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.conversion import job
from mlx_hadamard.errors import first_line
from scripts.measuring import Row, report
from tests.support import seeded, ways
from tests.support.small_configs import small_config

TOKENS = mx.arange(4, 260, 11)[None]


def _in_mlx_vlm(folder: Path, wanted: mx.array) -> float | str:
    """Its error there, or why it does not run."""
    try:
        return max(ways.errors(ways.in_mlx_vlm(folder), TOKENS, wanted, False).values())
    except Exception as error:
        return first_line(error)[:100]


def check(kind: str, scratch: Path) -> Row:
    sys.stdout = sys.stderr  # some architectures print
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    try:
        source = seeded.write_model(scratch / "source", small_config(kind))
        wanted = Checkpoint.open(source).plain_model()(TOKENS)
        assert mx.isfinite(wanted).all() and wanted.ndim == 3, "its logits are not finite"
    except (Exception, SystemExit) as error:
        return {"result": "not built", "why": first_line(error)[:100]}
    try:
        convert(source, scratch / "rotated", quantize=False, calibration_tokens=24)
        models = (
            load(scratch / "rotated")[0],
            mlx_lm.utils.load_model(scratch / "rotated", trust_remote_code=True)[0],
        )
        worst = np.max([list(ways.errors(model, TOKENS, wanted).values()) for model in models])
        in_mlx_vlm = _in_mlx_vlm(scratch / "rotated", wanted)
        with mock.patch.object(job, "_LEAST_GUIDING_TOKENS", 0):  # as if the text were long
            packed = convert(source, scratch / "packed", calibration_tokens=48)
    except Exception as error:
        return {"result": "FAILED", "why": f"{type(error).__name__}: {first_line(error)[:200]}"}
    found = {
        "rotation_error": float(worst),
        "batches": ways.can_batch(models[0]),
        "kl_4_bits": packed.kl,
    }
    found["gradients"] = not any("no gradient" in note for note in packed.notes)
    right = worst < 1e-3 and (isinstance(in_mlx_vlm, str) or in_mlx_vlm < 1e-3)
    return {"result": "ok" if right else "FAILED", "in_mlx_vlm": in_mlx_vlm} | found


def sweep(kinds: list[str]) -> Iterator[Row]:
    pool = None
    for kind in kinds:  # in a worker, because a config that does not fit can crash or hang MLX
        pool = pool or multiprocessing.get_context("spawn").Pool(1)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                row = pool.apply_async(check, (kind, Path(scratch))).get(timeout=90)
            except multiprocessing.TimeoutError:
                pool.terminate()
                pool, row = None, {"result": "no answer"}
        yield {"type": kind} | row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="by default, all")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    folder = Path(mlx_lm.models.__file__).parent
    every = [module.name for module in pkgutil.iter_modules([str(folder)]) if not module.ispkg]
    models = [name for name in every if "\nclass Model(" in (folder / f"{name}.py").read_text()]
    report(sweep(args.types or sorted({*models, *seeded.FAMILIES})), args.json)


if __name__ == "__main__":
    main()
