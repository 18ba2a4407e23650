"""Memory, interruption and scaling of whole commands, on seeded models, under Linux."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx

from scripts import shapes
from scripts.measuring import Row, in_a_new_process, report
from tests.support import seeded

COMMAND = [sys.executable, "-m", "mlx_hadamard"]
SMALL = dict(hidden_size=512, intermediate_size=1536, num_attention_heads=8, num_key_value_heads=2)
LARGE = dict(
    hidden_size=2048, intermediate_size=5632, num_attention_heads=32, num_key_value_heads=4
)


def _write(folder: Path, config: shapes.Config) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    seeded.write_tokenizer(folder)
    mx.save_safetensors(str(folder / "model.safetensors"), shapes.dense_weights(config))


def model(scratch: Path, blocks: int, sizes: shapes.Config, vocabulary: int = 2048) -> Path:
    folder = scratch / f"source-{blocks}-{sizes['hidden_size']}"
    config = shapes.LLAMA_3_8B | sizes | {"num_hidden_layers": blocks, "vocab_size": vocabulary}
    if not folder.exists():  # in another process: a child's peak memory starts at its parent's
        in_a_new_process(_write, folder, config)
    return folder


def run(*arguments: object, command: list[str] = COMMAND, **environment: str) -> Row:
    """The command's JSON, its peak resident memory and its time."""
    began, line = time.perf_counter(), [*command, *map(str, arguments), "--json"]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    process = subprocess.Popen(line, env=os.environ | environment, **pipes)
    result, (_, _, usage) = json.loads(process.stdout.read() or "{}"), os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * 1024 / 1e6
    return result | {"peak_mb": peak, "seconds": time.perf_counter() - began}


def compared(what: str, first: Row, second: Row, *keys: str) -> Row:
    row: Row = {"what": what}
    for key in keys:
        row |= {
            key: [round(first[key], 4), round(second[key], 4)],
            f"{key}_ratio": second[key] / first[key],
        }
    return row


def depth(scratch: Path, text: Path) -> Row:
    flags = "--effort", "fast", "--calibration", text
    runs = [
        run("convert", model(scratch, n, SMALL), "-o", scratch / f"depth-{n}", *flags)
        for n in (4, 40)
    ]
    return compared("4 and 40 blocks", *runs, "peak_mb", "seconds")


def large(scratch: Path, text: Path) -> Row:
    source = model(scratch, 32, LARGE, 32000)
    result = run("convert", source, "-o", scratch / "large", "--effort", "fast")
    size = (source / "model.safetensors").stat().st_size / 1e6
    return {
        "what": "a large source, sampling its own text",
        "source_mb": size,
        "peak_mb": result["peak_mb"],
        "ratio": result["peak_mb"] / size,
        "seconds": result["seconds"],
    }


def long_text(scratch: Path, text: Path) -> Row:
    source, runs = model(scratch, 1, SMALL), []
    for times in 1, 10:
        path = scratch / f"text-{times}.txt"
        path.write_text(text.read_text(encoding="utf-8")[:40_000] * times, encoding="utf-8")
        runs.append(
            run("perplexity", source, "--reference", source, "--text", path, "--context", 512)
        )
    return compared("a text and ten times as much", *runs, "tokens", "peak_mb", "seconds")


def kills(scratch: Path, text: Path) -> Row:
    """Each trial is killed once, at any moment of a run, and then run again."""
    flags = "--effort", "fast", "--calibration-tokens", "256"
    arguments = ["convert", str(model(scratch, 4, SMALL)), *flags, "-o"]
    seconds = run(*arguments, scratch / "unbroken")["seconds"]
    wanted, rng = (scratch / "unbroken/model.safetensors").read_bytes(), random.Random(0)
    identical = resumed = 0
    for trial in range(20):
        output = scratch / f"killed-{trial}"
        with subprocess.Popen(
            [*COMMAND, *arguments, output], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        ) as process:
            time.sleep(rng.uniform(0, seconds))
            process.kill()
        resumed += any(scratch.glob(f".{output.name}.partial/journal/*.safetensors"))
        if not output.exists():
            run(*arguments, output)
        identical += (output / "model.safetensors").read_bytes() == wanted
    return {"what": "20 kills", "identical": identical, "with_work_saved": resumed}


def ranks(scratch: Path, text: Path) -> Row:
    """The ranks get what `mlx.launch` would give them. Its own loop would take one of two cores."""
    arguments = "convert", model(scratch, 8, SMALL), "-o"
    (scratch / "hosts.json").write_text(json.dumps([["127.0.0.1:32323"], ["127.0.0.1:32324"]]))
    cores, hosts = sorted(os.sched_getaffinity(0)), str(scratch / "hosts.json")

    def rank(number: int, output: str, **environment: str) -> Row:
        pinned = ["taskset", "--cpu-list", str(cores[number]), *COMMAND]
        return run(*arguments, scratch / output, command=pinned, **environment)

    with ThreadPoolExecutor(2) as pool:
        two, _ = pool.map(lambda n: rank(n, "two", MLX_RANK=str(n), MLX_HOSTFILE=hosts), (0, 1))
    return compared("two ranks and one, of a core each", two, rank(0, "one"), "seconds", "kl")


def main() -> None:
    parts = {part.__name__: part for part in (depth, large, long_text, kills, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="any long text")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    def rows() -> Iterator[Row]:
        with tempfile.TemporaryDirectory() as scratch:
            yield from (parts[name](Path(scratch), args.text) for name in args.only)

    report(rows(), args.json)


if __name__ == "__main__":
    main()
