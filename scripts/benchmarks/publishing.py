"""`--dry-run` against the real run, several sizes against one, `--size`, and `compare --stock`.

Each conversion has a process of its own, whose peak resident size is its memory. Needs Linux.
"""

import argparse
import filecmp
import json
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import mlx_lm

import mlx_hadamard
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.engine.generation import Generator, Sampling
from mlx_hadamard.progress import Countdown, Expected
from scripts.measuring import Row, in_a_new_process, report

CONTEXT = 1024


class Recorder(Countdown):
    def __init__(self) -> None:
        self.events: list[tuple[float, str, float]] = []
        super().__init__(lambda stage, _, __, left: self.events.append((time.time(), stage, left)))

    def expect(self, stages: Sequence[Expected]) -> None:
        super().expect(stages)
        self.expected: Counter[str] = Counter()
        for stage in stages:
            self.expected[stage.stage] += sum(stage.seconds)


def _peak() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Measured(NamedTuple):
    result: Any
    peak: int
    cpu_seconds: float  # of all threads. Other work on the machine moves it less than the clock
    stages: list[Row]  # each one's time, and the time left as it began


def _converting(*arguments: Any, **settings: Any) -> Measured:
    recorder, began = Recorder(), time.process_time()
    result = mlx_hadamard.convert(*arguments, progress=recorder, **settings)
    end, stages = time.time(), {}
    for (at, stage, left), (later, *_) in pairwise([*recorder.events, (end,)]):
        first = {"stage": stage, "estimate": recorder.expected[stage], "seconds": 0.0}
        row = stages.setdefault(stage, first | {"left_said": left, "left": end - at})
        row["seconds"] += later - at
    return Measured(result, _peak(), time.process_time() - began, list(stages.values()))


def _running(folder: str) -> int:
    writer = Generator.open(Checkpoint.open(folder), Sampling(8))
    writer.complete(list(range(10, 10 + CONTEXT - 8)))
    return _peak()


@dataclass(frozen=True)
class Trial:
    args: argparse.Namespace
    work: Path

    def convert(self, name: str, **settings: Any) -> Measured:
        settings |= self.args.settings
        return in_a_new_process(_converting, self.args.model, self.work / name, **settings)

    @cached_property
    def one(self) -> Measured:
        return self.convert("one")


def dry_run(trial: Trial) -> Iterator[Row]:
    began, (plan, *_) = time.time(), trial.convert("plan", dry_run=True, context=CONTEXT)
    yield {"what": "the dry run", "seconds": time.time() - began}
    made, peak, cpu_seconds, stages = trial.one
    yield from stages
    for what, estimate, real in (
        ("bytes", plan.bytes, made.bytes),
        ("memory to convert", plan.convert_memory_bytes, peak),
        ("memory to run", plan.run_memory_bytes, in_a_new_process(_running, made.path)),
        ("seconds", plan.seconds, made.seconds),
    ):
        yield {"what": what, "estimate": estimate, "real": real, "ratio": estimate / real}
    yield {"what": "the real run", "cpu_seconds": cpu_seconds}


def sizes(trial: Trial) -> Iterator[Row]:
    alone, together = trial.one, trial.convert("set", bits=[3, 4, 6])
    one, three = alone.result, together.result[1]
    names = [path.name for path in Path(one.path).iterdir()]
    same = filecmp.cmpfiles(one.path, three.path, names, shallow=False)[0]
    yield {"what": "the 4-bit folders", "same_bytes": same == names}
    for what, first, second in (
        ("seconds", one.seconds, three.seconds),
        ("CPU seconds", alone.cpu_seconds, together.cpu_seconds),
    ):
        yield {"what": what, "one_size": first, "three_sizes": second, "ratio": second / first}


def size(trial: Trial) -> Iterator[Row]:
    wanted = [round(megabytes * 1e6) for megabytes in trial.args.megabytes]
    for limit, each in zip(wanted, trial.convert("sized", size=wanted).result, strict=True):
        found = sum(path.stat().st_size for path in Path(each.path).glob("*.safetensors"))
        yield {"size": limit, "bytes": found, "unused": 1 - found / limit}


def stock(trial: Trial) -> Iterator[Row]:
    args, work = trial.args, trial.work
    with redirect_stdout(None):
        mlx_lm.convert(args.model, work / "stock", quantize=True)
    settings = dict(reference=args.model, stock=True, context=CONTEXT, windows=args.windows)
    real, row = map(vars, mlx_hadamard.compare([work / "stock"], args.text, **settings))
    for key in "bytes", "perplexity", "kl", "kl_p99", "top1_agreement":
        yield {
            "what": key,
            "in_memory": row[key],
            "folder": real[key],
            "ratio": row[key] / real[key],
        }


def main() -> None:
    parts = {part.__name__: part for part in (dry_run, sizes, size, stock)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--settings", type=json.loads, default={}, help="of `convert`, as JSON")
    parser.add_argument(
        "--megabytes", type=float, nargs="+", default=[50, 75, 100], help="for size"
    )
    parser.add_argument("--text", type=Path, help="for stock: wiki.test.raw, for the docs")
    parser.add_argument("--windows", type=int, default=4, help=f"for stock: of {CONTEXT} tokens")
    parser.add_argument("--work", type=Path, help="a new folder, in which to keep the outputs")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(args, args.work or Path(scratch))
        report((row for name in args.parts for row in parts[name](trial)), args.json)


if __name__ == "__main__":
    main()
