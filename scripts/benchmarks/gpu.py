"""Kernels and conversion on a GPU, each beside its peer from the same run. Weights are seeded."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mlx_hadamard import convert, kernels
from mlx_hadamard.checkpoint.building import build, dense_weights
from mlx_hadamard.doctor.installation import device_name
from mlx_hadamard.models.acceleration import accelerate
from scripts import shapes
from scripts.benchmarks.gpu_operations import error, fused_kernels, matmuls, matvecs, solver
from scripts.measuring import Row, report
from tests.support import seeded


def logits(model: nn.Module, tokens: mx.array) -> list[mx.array]:
    """Those of a prompt, and those of eight more tokens through the cache."""
    cache = make_prompt_cache(model)
    prompt = model(tokens[None, :-8], cache=cache)
    return [
        prompt,
        mx.concatenate([model(t[None, None], cache=cache) for t in tokens[-8:]], axis=1),
    ]


def parity() -> Iterator[Row]:
    """Both paths in bfloat16 against the same weights in float32: the cost of rounding."""
    for name, full in shapes.MODELS.items():
        config = shapes.shortened(full, 6) | {"vocab_size": 32768}
        weights, tokens = shapes.packed_weights(config), mx.random.randint(0, 32768, (520,))
        results = {}
        for path in "fast", "plain", "float32":
            mx.random.seed(1)
            model, rotated = shapes.rotated(config, weights)
            if path == "float32":
                model = build(rotated, dense_weights(model, mx.float32))
            results[path] = logits(accelerate(model, rotated) if path == "fast" else model, tokens)
        for index, phase in enumerate(("prefill", "decode")):
            fast, plain, exact = (result[index] for result in results.values())
            yield {
                "what": f"{name} {phase} logits, 6 blocks", "fast_from_plain": error(fast, plain),
                "fast_from_float32": error(fast, exact), "plain_from_float32": error(plain, exact),
            }  # fmt: skip


def conversion(blocks: int, **settings: Any) -> Iterator[Row]:
    config, began = shapes.LLAMA_3_8B | {"num_hidden_layers": blocks}, {}
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        (source / "config.json").write_text(json.dumps(config))
        seeded.write_tokenizer(source)
        mx.save_safetensors(str(source / "model.safetensors"), shapes.dense_weights(config))
        mx.clear_cache()
        mx.reset_peak_memory()
        start = time.perf_counter()
        result = convert(
            source,
            source / "out",
            **settings,
            progress=lambda stage, *_: began.setdefault(stage, time.perf_counter() - start),
        )
    yield {
        "what": f"converting {blocks} blocks of Llama-3-8B", "seconds": result.seconds,
        **{f"{stage} from": at for stage, at in began.items()},
        "peak_gb": mx.get_peak_memory() / 1e9, "kl": result.kl,
    }  # fmt: skip


def main() -> None:
    parts: dict[str, Callable[[], Iterator[Row]]] = {
        "kernels": fused_kernels,
        "matmuls": matmuls,
        "matvecs": matvecs,
        "parity": parity,
        "solver": solver,
        "convert": lambda: conversion(
            args.blocks, mode=args.mode, bpw=args.bpw, effort=args.effort
        ),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--blocks", type=int, default=32, help="of the model that is converted")
    parser.add_argument("--mode", default="affine", help="for that conversion")
    parser.add_argument("--bpw", type=float, help="for that conversion")
    parser.add_argument("--effort", default="default", help="for that conversion")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if kernels.on_cpu():
        parser.error("MLX finds no GPU.")

    def rows() -> Iterator[Row]:
        yield {"device": device_name(), "mlx": mx.__version__}
        for name in args.only:
            yield from parts[name]()
            mx.clear_cache()

    report(rows(), args.json)


if __name__ == "__main__":
    main()
