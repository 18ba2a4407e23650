"""Compares seeded vision models in mlx-vlm, after conversion, with their sources in transformers.

This needs PyTorch. --python names the interpreter of another environment, which has mlx-vlm and
need not have mlx-lm or this package. Each figure is a mean KL on a prompt with an image.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers

import seeded
from measuring import Row, report
from mlx_hadamard import convert, load
from seeded_wrappers import IMAGE, WRAPPERS, prompt

MOST_KL = 1e-4  # from transformers, for rotation alone
MOST_KL_BETWEEN = 1e-4  # on text, between mlx-vlm and this package, for the same packed weights
EXACT = {name: dict(quantize=False, rotation=name) for name in ("none", "fused", "online")}
PACKED = {
    "fused 4-bit": dict(rotation="fused"),
    "online 5 bpw": dict(bpw=5),
    "trellis 4-bit": dict(mode="trellis"),
}


def write_source(kind: str, folder: Path) -> torch.nn.Module:
    """transformers builds and saves it, so that the names and layouts are its own."""
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(WRAPPERS[kind].config(kind))))
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    for name, tensor in model.named_parameters():
        shape = (
            (len(tensor), tensor[0].numel())
            if tensor.ndim > 3 or "conv" in name and tensor.ndim == 3
            else tuple(tensor.shape)
        )
        family = WRAPPERS[kind].family if "language_model" in name else ""
        values = seeded._random(name, shape, family, 0).reshape(tensor.shape)
        tensor.data = torch.tensor(values, dtype=torch.float32)
    model.save_pretrained(folder)
    seeded.write_tokenizer(folder)
    return model.eval()


def in_transformers(kind: str, model: torch.nn.Module, inputs: dict[str, np.ndarray]) -> np.ndarray:
    given = {name: torch.tensor(x) for name, x in inputs.items()}
    if kind.startswith(("qwen", "gemma")):
        name = "token_type_ids" if kind == "gemma3" else "mm_token_type_ids"
        given[name] = (given["input_ids"] == IMAGE).long()
    with torch.no_grad():
        return model(**given).logits[0].numpy()


def mean_kl(wanted: np.ndarray, found: np.ndarray) -> float:
    p, q = (
        x - np.logaddexp.reduce(x, axis=-1, keepdims=True)
        for x in (wanted.astype(np.float64), found.astype(np.float64))
    )
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def in_mlx_vlm(python: str, inputs: dict[str, np.ndarray], folders: list[Path]) -> dict[str, str]:
    """Leaves the logits in each folder, and returns the errors."""
    np.savez(file := folders[0].parent / "prompt.npz", **inputs)
    command = [python, str(Path(__file__).with_name("logits_in_mlx_vlm.py")), file, *folders]
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])["errors"]


def check(kind: str, python: str, scratch: Path) -> Row:
    inputs, source = prompt(kind), scratch / "source"
    wanted = in_transformers(kind, write_source(kind, source), inputs)
    for name, settings in (EXACT | PACKED).items():
        convert(source, scratch / name, effort="fast", calibration_tokens=512, **settings)
    errors = in_mlx_vlm(python, inputs, [scratch / name for name in ("source", *EXACT, *PACKED)])
    row: Row = {"type": kind}
    for name in "source", *EXACT, *PACKED:
        row[name] = errors.get(name) or mean_kl(wanted, np.load(scratch / name / "logits.npy"))
    # Rounding moves the logits too far for transformers to show a layer that mlx-vlm misreads.
    text = inputs["input_ids"][:, -24:]
    errors |= in_mlx_vlm(python, {"input_ids": text}, [scratch / name for name in PACKED])
    row["packed, from this package"] = max(
        mean_kl(
            np.array(load(scratch / name)[0](mx.array(text))[0]),
            np.load(scratch / name / "logits.npy"),
        )
        if name not in errors
        else np.inf
        for name in PACKED
    )
    row["ok"] = (
        all(name not in errors and row[name] < MOST_KL for name in EXACT)
        and row["packed, from this package"] < MOST_KL_BETWEEN
    )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="one that can import mlx-vlm")
    parser.add_argument("types", nargs="*", help=f"default: {', '.join(WRAPPERS)}")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder, in which the models are left")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        rows = (check(kind, args.python, root / kind) for kind in args.types or WRAPPERS)
        sys.exit(not all(row["ok"] for row in report(rows, args.json)))


if __name__ == "__main__":
    main()
