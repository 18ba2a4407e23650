"""Draws KL against bits per weight, from the results.json that benchmarks/quality.py keeps."""

import argparse
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.ticker import FormatStrFormatter

# A label, the recipes that it covers, and a style. Marks differ too, so colour is never needed.
SERIES = (
    ("mlx-lm, plain rounding", r"rounding(-\d)?", "o-", "#777777"),
    ("mlx-lm, mixed recipes", r"mixed_.*", "s", "#777777"),
    ("mlx-lm, AWQ", r"awq(,embedding=4)?", "^", "#009e73"),
    ("mlx-lm, GPTQ", r"gptq(,embedding=4)?", "v", "#e69f00"),
    ("mlx-lm, DWQ", r"dwq", "x", "#cc79a7"),
    ("mlx-lm, dynamic", r"dynamic(,\w+=[\d.]+)*", "<", "#009e73"),
    ("llama.cpp", r"I?Q\d_\w+", "h", "#d55e00"),
    ("auto-round", r"auto-round(,embedding=4)?", "+", "#d55e00"),
    ("mlx-hadamard --bpw", r"(bpw|size_of)=[\w.-]+", "D--", "#56b4e9"),
    ("mlx-hadamard --bpw --effort best", r"bpw=[\d.]+,effort=best", "D-", "#0072b2"),
    ("mlx-hadamard --rotation fused", r"rotation=fused(,bpw=[\d.]+)?", "P", "#0072b2"),
    ("mlx-hadamard --mode trellis", r"mode=trellis,(bpw|size_of)=[\w.-]+", "*--", "#555555"),
    ("mlx-hadamard --mode trellis --effort best", r"mode=trellis,.*,effort=best", "*-", "#000000"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("output", type=Path, help="an .svg file")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
    for label, pattern, style, colour in SERIES:
        rows = [row for recipe, row in results.items() if re.fullmatch(pattern, recipe)]
        if points := sorted((row["bpw"], row["kl"]) for row in rows if "kl" in row):
            axes.plot(*zip(*points, strict=True), style, color=colour, label=label)
    axes.set(xlabel="Bits per weight", ylabel="KL from the original, nats (lower is closer)")
    axes.set(title=f"{args.results.parent.name} on WikiText-2", yscale="log")
    axes.set_yticks([0.02, 0.05, 0.1, 0.2, 0.5, 1, 2])
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    figure.savefig(args.output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
