"""Decoding speed on the CPU beside stock mlx-lm's and llama.cpp's, and memory over 20 loads."""

import argparse
import gc
import json
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np

from measuring import Row, decode_rate, medians, report, seconds
from mlx_hadamard import load
from mlx_hadamard.checkpoint.files import weight_bytes
from mlx_hadamard.kernels.cpu.library import thread_count

PROMPT = mx.arange(100, 108)


def llama_cpp_rate(gguf: Path) -> float:
    flags = "-p", "0", "-n", "128", "-r", "1", "-t", str(thread_count()), "-o", "json"
    done = subprocess.run(["llama-bench", "-m", gguf, *flags], capture_output=True, check=True)
    return json.loads(done.stdout)[0]["avg_ts"]


def read_rate(parts: list[np.ndarray]) -> float:
    """Bytes a second that all the cores can read from memory."""
    with ThreadPoolExecutor(len(parts)) as pool:
        return sum(part.nbytes for part in parts) / seconds(lambda: list(pool.map(np.max, parts)))


def decoding(converted: Path, stock: str, gguf: Path | None, others: list[Path]) -> Row:
    size = weight_bytes(converted)
    memory = [np.ones(1 << 27, np.int32) for _ in range(thread_count())]
    trials = {
        "ours": partial(decode_rate, load(converted)[0], PROMPT, 128),
        "stock": partial(decode_rate, mlx_lm.load(stock)[0], PROMPT, 8),
        "bandwidth_limit": lambda: read_rate(memory) / size,
    }
    trials |= {other.name: partial(decode_rate, load(other)[0], PROMPT, 128) for other in others}
    rates = medians(trials | ({"llama_cpp": partial(llama_cpp_rate, gguf)} if gguf else {}), 5)
    return {"what": "decode, tokens/s", **rates, "ratio": rates["ours"] / rates["stock"]}


def reloading(converted: Path) -> Row:
    resident = []
    for _ in range(20):
        decode_rate(load(converted)[0], PROMPT, 4)
        gc.collect()
        mx.clear_cache()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        resident.append(pages * os.sysconf("SC_PAGESIZE") / 1e6)
    after = {f"after_{n}": resident[n - 1] for n in (1, 5, 10, 20)}
    return {"what": "resident MB", **after, "held_by_mlx": mx.get_active_memory() / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converted", type=Path, help="the output of `mlx-hadamard convert`")
    parser.add_argument("stock", help="the output of `mlx_lm.convert -q`")
    parser.add_argument("--gguf", type=Path, help="the same model as Q4_0; needs llama-bench")
    parser.add_argument("--also", type=Path, nargs="+", default=[], help="further conversions")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    def rows() -> Iterator[Row]:
        yield reloading(args.converted)
        yield decoding(args.converted, args.stock, args.gguf, args.also)

    report(rows(), args.json)


if __name__ == "__main__":
    main()
