"""Timing, scoring and reporting, shared by the benchmarks."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.generate import generate_step

from mlx_hadamard import kernels
from mlx_hadamard.evaluate.scoring import logits_of

Row = dict[str, Any]


def seconds(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began


def in_a_new_process(function: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    """A child's peak memory starts at its parent's, so the parent should do no work itself."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments, **settings).result()


def medians(
    trials: dict[str, Callable[[], float]], repeats: int, warm: bool = True
) -> dict[str, float]:
    """The trials take turns, so that a slow spell of the machine hits them all."""
    rounds = [{name: trial() for name, trial in trials.items()} for _ in range(repeats + warm)]
    return {name: statistics.median(each[name] for each in rounds[warm:]) for name in trials}


def decode_rate(model: nn.Module, prompt: mx.array, count: int, cache: Any = None) -> float:
    """Tokens a second through mlx-lm's own loop, after the prompt has been read."""
    steps = generate_step(prompt, model, max_tokens=count + 2, prompt_cache=cache)
    next(steps)
    rate = count / seconds(lambda: [next(steps) for _ in range(count)])
    steps.close()
    mx.synchronize()
    return rate


@kernels.recycling_buffers(2 << 30)
def scores(models: list[nn.Module], windows: np.ndarray) -> list[tuple[float, float]]:
    """Each model's KL from the first, and its perplexity. The first runs once for all of them."""
    sums = np.zeros((len(models), 2))
    for window in windows:
        targets, wanted = mx.array(window[1:]), None
        for row, model in zip(sums, models, strict=True):
            (logits,) = logits_of(model, window[:-1])
            wanted = logits if wanted is None else wanted
            values = kernels.divergence(wanted, logits)[0], kernels.cross_entropy(logits, targets)
            row += [np.mean(np.array(x), dtype=np.float64) / len(windows) for x in values]
    return [(kl, np.exp(loss)) for kl, loss in sums]


def report(rows: Iterable[Row], as_json: bool) -> list[Row]:
    """Each row as soon as it is measured; with `as_json`, all of them as one array at the end."""
    kept = []
    for row in rows:
        kept.append(row)
        shown = {key: f"{x:.4g}" if isinstance(x, float) else x for key, x in row.items()}
        line = ", ".join(f"{key}: {value}" for key, value in shown.items())
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)
    if as_json:
        print(json.dumps(kept, indent=2))
    return kept
