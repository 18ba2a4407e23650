"""Compares this package with transformers, which needs PyTorch and Accelerate.

Without --text, it checks the logits of every seeded family, as loaded and after rotation alone.
With it, it checks the perplexity of real models on the same windows, and the speed of scoring.
"""

import argparse
import math
import sys
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers

import seeded
from measuring import Row, medians, report, seconds
from mlx_hadamard import InputError, convert, kernels, load
from mlx_hadamard.evaluate.perplexity import open_pair, read_windows
from mlx_hadamard.evaluate.scoring import score
from mlx_hadamard.progress import silent

_SCALED = dict(rope_theta=500.0, factor=4.0, original_max_position_embeddings=64)
CONFIGS = {kind: seeded.family_config(kind) for kind in seeded.FAMILIES} | {
    "llama, llama3 RoPE": seeded.family_config(
        "llama",
        rope_parameters=_SCALED
        | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0),
    ),
    "qwen2, YaRN": seeded.family_config("qwen2", rope_parameters=_SCALED | dict(rope_type="yarn")),
}
MOST_KL = 1e-6


def in_torch(model: str | Path, **settings: object) -> torch.nn.Module:
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, **settings
    )
    return loaded.float().eval()


def family(name: str, scratch: Path) -> Row:
    source, tokens = seeded.write_model(scratch / "source", CONFIGS[name]), np.arange(4, 260, 4)
    peer = in_torch(source, attn_implementation="eager")
    wanted = mx.array(peer(torch.tensor(tokens[None])).logits[0].numpy())

    def kl(folder: Path) -> float:
        found = load(folder)[0](mx.array(tokens[None]))[0]
        return kernels.divergence(wanted, found)[0].mean().item()

    row: Row = {"family": name, "loaded": kl(source)}
    for rotation in "online", "fused":
        try:
            settings = dict(quantize=False, rotation=rotation, calibration_tokens=64)
            row[rotation] = kl(Path(convert(source, scratch / rotation, **settings).path))
        except InputError:
            row[rotation] = "refused"
    return row | {"ok": all(x < MOST_KL for x in row.values() if isinstance(x, float))}


def families() -> Iterator[Row]:
    for name in CONFIGS:
        with tempfile.TemporaryDirectory() as scratch:
            yield family(name, Path(scratch))


def real_model(name: str, text: Path, count: int) -> Row:
    checkpoints, tokenizer = open_pair(name, None, False)
    windows = read_windows(checkpoints, tokenizer, text=text, context=1024, windows=count)
    ours, peer, perplexities = checkpoints[0].model(), in_torch(name), {}

    def with_ours() -> None:
        perplexities["ours"] = score(ours, windows, None, silent).perplexity

    def with_peer() -> None:
        rows = torch.tensor(windows, dtype=torch.long)[:, None]
        losses = [peer(row, labels=row, use_cache=False).loss.item() for row in rows]
        perplexities["transformers"] = math.exp(np.mean(losses))

    times = medians(
        {"ours": partial(seconds, with_ours), "peer": partial(seconds, with_peer)}, 3, False
    )
    difference = perplexities["ours"] / perplexities["transformers"] - 1
    return {
        "model": name, **perplexities, "difference": difference,
        **{f"{key}_tokens_per_second": windows.size / t for key, t in times.items()},
        "speed_ratio": times["peer"] / times["ours"], "ok": abs(difference) < 1e-3,
    }  # fmt: skip


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="hub names or folders, for --text")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    rows = (
        (real_model(name, args.text, args.windows) for name in args.models)
        if args.text
        else families()
    )
    return 0 if all(row["ok"] for row in report(rows, args.json)) else 1


if __name__ == "__main__":
    sys.exit(main())
