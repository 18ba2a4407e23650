"""Compares the perplexity of real models, and the speed of scoring, with transformers'.

Both read the same windows. It needs PyTorch.
"""

import argparse
import math
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from mlx_hadamard.evaluate.perplexity import open_pair, read_windows
from mlx_hadamard.evaluate.scoring import score
from mlx_hadamard.progress import silent
from scripts.measuring import Row, medians, report, seconds


def real_model(name: str, text: Path, count: int) -> Row:
    checkpoints, tokenizer = open_pair(name, None, False)
    windows = read_windows(checkpoints, tokenizer, text=text, context=1024, windows=count)
    ours, perplexities = checkpoints[0].model(), {}
    peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()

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
    parser.add_argument("models", nargs="+", help="hub names or folders")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    rows = (real_model(name, args.text, args.windows) for name in args.models)
    return 0 if all(row["ok"] for row in report(rows, args.json)) else 1


if __name__ == "__main__":
    sys.exit(main())
