"""Times reading and tokenizing a text and ten times that text, with spaces and without."""

import argparse
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.conversion.source.reading import TEXT
from mlx_hadamard.text.documents import read_documents
from mlx_hadamard.text.windows import cut, tokenize
from scripts.measuring import Row, medians, report, seconds

# What each text is drawn from.
UNITS = {
    "with spaces": [f"{word} " for word in TEXT.split()],
    "without spaces": [*map(chr, range(0x4E00, 0x5200)), *"，。" * 40],
}


def write_text(path: Path, units: list[str], size: int) -> Path:
    count = round(size / np.mean([len(unit.encode()) for unit in units]))
    path.write_text("".join(np.random.default_rng(0).choice(units, count)), encoding="utf-8")
    return path


def time_reading(path: Path, tokenizer: TokenizerWrapper) -> float:
    return seconds(lambda: cut(tokenize(read_documents(path, tokenizer), tokenizer), 2048, []))


def rows(tokenizer: TokenizerWrapper, folder: Path, size: int, repeats: int) -> Iterator[Row]:
    for kind, units in UNITS.items():
        sizes = {"seconds": size, "seconds for ten times": 10 * size}
        paths = {name: write_text(folder / f"{n}.txt", units, n) for name, n in sizes.items()}
        trials = {name: functools.partial(time_reading, x, tokenizer) for name, x in paths.items()}
        times = medians(trials, repeats, warm=False)
        short, long = times.values()
        yield {"text": kind, "bytes": size, **times, "ratio": long / short}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bytes", type=int, default=400_000, help="of the shorter text")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    tokenizer = Checkpoint.open(args.model).tokenizer()
    with tempfile.TemporaryDirectory() as scratch:
        report(rows(tokenizer, Path(scratch), args.bytes, args.repeats), args.json)


if __name__ == "__main__":
    main()
