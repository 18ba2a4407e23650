"""Checks the evaluator against a published figure: GPT-2 scores 29.94 on WikiText-2."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from mlx_hadamard import perplexity

PUBLISHED, TOLERANCE = 29.94, 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="wiki.test.raw")
    lines = parser.parse_args().text.read_bytes().decode().splitlines(keepends=True)
    # As on the hub: a blank line is an empty row, and the others keep their newline.
    rows = [json.dumps({"text": line if line.strip() else ""}) for line in lines]
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "rows.jsonl")
        path.write_text("\n".join(rows))
        score = perplexity("openai-community/gpt2", path, context=1024)
    print(f"{score.perplexity:.3f} on {score.tokens:,} tokens; the published figure is {PUBLISHED}")
    return 0 if abs(score.perplexity - PUBLISHED) <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
