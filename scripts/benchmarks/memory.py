"""The peak memory and the time of each step of a conversion beside their estimates.

The models are seeded. Few decoder layers are enough, since only sampling's peak follows the depth.
On a CPU, which must run Linux, it counts the resident size. On a GPU it counts MLX's arrays.
"""

import argparse
import itertools
import json
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np

from mlx_hadamard import convert, kernels, load, perplexity
from mlx_hadamard.checkpoint.files import weight_bytes
from mlx_hadamard.conversion import pipeline
from mlx_hadamard.conversion.forecast.memory import memory_by_step
from mlx_hadamard.conversion.forecast.schedule import schedule
from mlx_hadamard.conversion.rotation.stage import rotate_stage
from mlx_hadamard.conversion.solve import stages
from mlx_hadamard.progress import Expected
from scripts import shapes
from scripts.large_sources import write_source
from scripts.measuring import Row, decode_rate, in_a_new_process, report

_ONE_LAYER = shapes.LLAMA_3_8B | dict(num_hidden_layers=1, head_dim=64, num_attention_heads=8)
SHAPES = {
    "vocabulary": _ONE_LAYER | dict(
        vocab_size=262144, hidden_size=2560, intermediate_size=1024, tie_word_embeddings=True
    ),
    "experts": _ONE_LAYER | dict(
        model_type="qwen3_moe", vocab_size=2048, hidden_size=2048, moe_intermediate_size=768,
        num_experts=128, num_experts_per_tok=8, decoder_sparse_step=1, mlp_only_layers=[],
        norm_topk_prob=True,
    ),
    "dense": _ONE_LAYER | dict(vocab_size=2048, hidden_size=2560, intermediate_size=10240),
}  # fmt: skip
_SHAPES = SHAPES | shapes.MODELS
_WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size")
_STEPS = {
    "prepare": "reading",
    "check_reading": "reading",
    "load_or_compute_corpus": "sampling",
    "load_or_compute_sensitivity": "measuring",
    "load_or_compute_costs": "trying schemes",  # it has no estimate of its own, and counts in "all"
    "solve_stages": "embeddings",
    "refine": "refining",
    "write_model": "writing",
    "verify": "verifying",
    "score_stock": "verifying",
}


class Meter:
    """Peaks above the memory that was in use when it was made."""

    def __init__(self) -> None:
        kernels.backend()  # its libraries belong to the base
        self._base = self._status("VmRSS") if kernels.on_cpu() else mx.get_active_memory()
        self.take()

    @staticmethod
    def _status(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])

    def take(self) -> int:
        """The peak since the last call."""
        if kernels.on_cpu():
            peak = self._status("VmHWM")
            Path("/proc/self/clear_refs").write_text("5")
        else:
            peak = mx.get_peak_memory()
            mx.reset_peak_memory()
        return peak - self._base


def _converting(source: Path, output: Path, settings: dict[str, Any]) -> list[Row]:
    warnings.simplefilter("ignore")  # a seeded model looks damaged
    meter, peaks, estimates, expected = Meter(), {}, {}, []
    reports: list[tuple[str, float]] = []

    def measured(step: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            peaks[step] = max(peaks.get(step, 0), meter.take())
            print(
                f"{step} is done after {time.perf_counter() - reports[0][1]:.0f} s: {peaks}",
                file=sys.stderr,
            )
            return result

        return run

    def rotating(stage: Any, *args: Any) -> Any:
        if not stage.path:
            peaks["decoder layers"] = meter.take()
        return rotate_stage(stage, *args)

    def running(jobs: list[Any], *args: Any, run: Any = pipeline.run) -> Any:
        estimates.update(memory_by_step(jobs[0]))
        expected.extend(schedule(jobs))
        kernels.return_memory()
        meter.take()
        reports.append(("", time.perf_counter()))
        return run(jobs, *args)

    def progress(stage: str, *_: int) -> None:
        reports.append((stage, time.perf_counter()))

    steps = {name: measured(step, getattr(pipeline, name)) for name, step in _STEPS.items()}
    with (
        mock.patch.multiple(pipeline, run=running, **steps),
        mock.patch.object(stages, "rotate_stage", rotating),
    ):
        convert(source, output, progress=progress, **settings)
    progress("")
    peaks["all"], estimates["all"] = max(peaks.values()), max(estimates.values())
    rows = [
        {"step": step, "peak_mb": round(peak / 1e6)}
        | ({"estimate_mb": round(x / 1e6), "ratio": peak / x} if (x := estimates.get(step)) else {})
        for step, peak in peaks.items()
        if step in estimates or step in ("trying schemes", "writing")
    ]
    return [*rows, *_times(reports, expected)]


def _planning(source: Path, output: Path, settings: dict[str, Any]) -> list[Row]:
    plan = convert(source, output, dry_run=True, **settings)
    sizes = {"output": plan.bytes, "memory": plan.convert_memory_bytes, "disk": plan.disk_bytes}
    row = {f"{name}_gb": size / 1e9 for name, size in sizes.items()}
    return [{"step": "forecast", **row, "minutes": plan.seconds / 60, "notes": plan.notes}]


def _generating(output: Path) -> list[Row]:
    rate = decode_rate(load(output)[0], mx.arange(4, 12), 4)
    return [{"step": "generating", "tokens_per_second": rate}]


def _times(reports: list[tuple[str, float]], expected: list[Expected]) -> Iterator[Row]:
    """The time until a report counts for its stage."""
    took = defaultdict(list)
    for (_, began), (stage, ended) in itertools.pairwise(reports):
        took[stage].append(ended - began)
    for stage, forecast in expected:
        yield {"step": stage, "seconds": sum(took[stage]), "forecast": sum(forecast)}
    if layers := took["Solving blocks"][1:-1]:
        each = {"seconds": statistics.median(layers), "each": [round(x, 1) for x in layers]}
        yield {"step": "Solving a decoder layer"} | each
    whole = sum(sum(stage.seconds) for stage in expected)
    yield {"step": "All", "seconds": reports[-1][1] - reports[0][1], "forecast": whole}


def _scoring(source: Path, text: Path, model: Path) -> list[Row]:
    meter = Meter()
    with kernels.reference_only():
        perplexity(model, text, reference=source, context=2048, windows=1)
    beyond = meter.take() - weight_bytes(model) - weight_bytes(source)
    return [{"step": "scoring", "beyond_models_mb": round(beyond / 1e6)}]


def _rows(name: str, scratch: Path, args: argparse.Namespace) -> Iterator[Row]:
    source, output, text = scratch / "source", scratch / "output", scratch / "text.txt"
    text.write_bytes(bytes(np.random.default_rng(0).integers(32, 127, 1 << 17).tolist()))
    if name in _SHAPES:
        config = {k: v // args.narrower if k in _WIDTHS else v for k, v in _SHAPES[name].items()}
        config = shapes.shortened(config, args.layers) if args.layers else config
        in_a_new_process(write_source, source, config, args.dry_run)
    else:
        source = Path(name)
    if args.scoring:
        yield from in_a_new_process(_scoring, source, text, source)
        return
    settings = json.loads(args.settings) | ({} if args.sample else {"calibration": text})
    if args.dry_run:
        yield from in_a_new_process(_planning, source, output, settings)
        return
    yield from in_a_new_process(_converting, source, output, settings)
    if args.generate:
        yield from in_a_new_process(_generating, output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_SHAPES, default=list(SHAPES))
    parser.add_argument("--model", help="a folder or a hub name, in place of the seeded shapes")
    parser.add_argument("--layers", type=int, help="decoder layers. By default, the shape's own")
    parser.add_argument("--narrower", type=int, default=1, help="divide the widths by this")
    parser.add_argument("--settings", default="{}", help="keywords of `convert`, as JSON")
    parser.add_argument("--sample", action="store_true", help="let the model sample its text")
    parser.add_argument("--generate", action="store_true", help="run the output afterwards")
    parser.add_argument("--dry-run", action="store_true", help="only forecast it")
    parser.add_argument("--scoring", action="store_true", help="measure `perplexity` instead")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    def rows() -> Iterator[Row]:
        for name in [args.model] if args.model else args.only:
            with tempfile.TemporaryDirectory() as scratch:
                yield from ({"shape": name} | row for row in _rows(name, Path(scratch), args))

    report(rows(), args.json)


if __name__ == "__main__":
    main()
