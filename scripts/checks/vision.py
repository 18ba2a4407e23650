"""Compares seeded vision models in mlx-vlm, after conversion, with their sources in transformers.

This needs PyTorch. --python names the interpreter of another environment, which has mlx-vlm and
need not have mlx-lm or this package. Each figure is a mean KL: for rotation alone from
transformers, on a prompt with an image, and for packed weights from this package, on text.
"""

import argparse
import copy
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

from mlx_hadamard import convert
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.model_file.trellis_layers import unpack_to_8_bits
from scripts.measuring import Row, report
from tests.support.recorded.wrappers import (
    IMAGE,
    RECORD,
    RECORDED,
    WRAPPERS,
    log_probabilities,
    prompt,
    write,
)

MOST_KL = 1e-4
TEXT = Path(__file__).parents[2] / "LICENSE"
EXACT = {name: dict(quantize=False, rotation=name) for name in ("none", "fused", "online")}
PACKED = {
    "fused 4-bit": dict(rotation="fused"),
    "online 5 bpw": dict(bpw=5),
    "trellis 4-bit": dict(mode="trellis"),
}


def layout(kind: str) -> Row:
    """The config and the tensors' shapes that transformers saves."""
    config = transformers.AutoConfig.for_model(**copy.deepcopy(WRAPPERS[kind].config(kind)))
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
        shapes = {name: x.shape for name, x in mx.load(f"{folder}/model.safetensors").items()}
        saved = json.loads(Path(folder, "config.json").read_text())
    return {"config": saved, "shapes": dict(sorted(shapes.items()))}


def in_transformers(kind: str, folder: Path, inputs: dict[str, np.ndarray]) -> np.ndarray:
    model, found = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not found["missing_keys"], f"transformers would make up {found['missing_keys']}"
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
    return json.loads(done.stdout.splitlines()[-1])


def check(kind: str, python: str, scratch: Path) -> Row:
    inputs, source = prompt(kind), write(scratch / "source", **layout(kind))
    wanted = in_transformers(kind, source, inputs)
    for name, settings in (EXACT | PACKED).items():
        tokens = 512 if name in PACKED else 32
        quick = dict(effort="fast", calibration=TEXT, calibration_tokens=tokens)
        convert(source, scratch / name, **quick, **settings)
    errors = in_mlx_vlm(python, inputs, [scratch / name for name in EXACT | PACKED])
    row: Row = {"type": kind}
    for name in EXACT:
        row[name] = errors.get(name) or mean_kl(wanted, np.load(scratch / name / "logits.npy"))
    # Rounding moves the logits too far for transformers to show a layer that mlx-vlm misreads.
    text = inputs["input_ids"][:, -24:]
    errors |= in_mlx_vlm(python, {"input_ids": text}, [scratch / name for name in PACKED])
    for name in PACKED:
        model, there = Checkpoint.open(scratch / name).plain_model(), scratch / name / "logits.npy"
        unpack_to_8_bits(model)  # as mlx-vlm does with trellis codes when it is alone
        row[name] = errors.get(name) or mean_kl(np.array(model(mx.array(text))[0]), np.load(there))
    return row | {"ok": not errors and all(row[name] < MOST_KL for name in EXACT | PACKED)}


def record(scratch: Path) -> None:
    lines = [f'"transformers": "{transformers.__version__}"']
    for kind in RECORDED:
        saved, inputs = layout(kind), prompt(kind)
        logits = in_transformers(kind, write(scratch / kind, **saved), inputs)
        values = log_probabilities(logits, inputs["input_ids"]).round(5).tolist()
        lines.append(f'"{kind}": {json.dumps(saved | {"log_probabilities": values})}')
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="one that can import mlx-vlm")
    parser.add_argument("--record", action="store_true", help="only write the tests' fixture")
    parser.add_argument("types", nargs="*", help=f"default: {', '.join(WRAPPERS)}")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--keep", type=Path, help="a new folder, in which the models are left")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        root = args.keep or Path(scratch)
        if args.record:
            return record(root)
        rows = (check(kind, args.python, root / kind) for kind in args.types or WRAPPERS)
        sys.exit(not all(row["ok"] for row in report(rows, args.json)))


if __name__ == "__main__":
    main()
