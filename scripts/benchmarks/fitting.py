"""Converts seeded models with `--fit`, and measures the peak of running each at its context.

The peak is the resident memory of a fresh process on a CPU, and MLX's own peak on a GPU.
"""

import argparse
import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import numpy as np

import mlx_hadamard
from mlx_hadamard import kernels
from mlx_hadamard.cache.installing import cache_bits
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.engine.generation import Generator
from mlx_hadamard.engine.sampling import Sampling
from scripts.measuring import Row, in_a_new_process, report
from tests.support import seeded

_SIZES = dict(vocab_size=32768, hidden_size=512, num_attention_heads=8, head_dim=64)
_SIZES |= dict(num_hidden_layers=8, max_position_embeddings=32768, tie_word_embeddings=False)
SHAPES = {
    "dense": ("llama", dict(intermediate_size=2048, num_hidden_layers=24)),
    "experts": (
        "qwen3_moe",
        dict(num_experts=32, num_experts_per_tok=4, moe_intermediate_size=256, mlp_only_layers=[]),
    ),
    "hybrid": (
        "qwen3_5",
        dict(intermediate_size=2048, num_hidden_layers=24, full_attention_interval=4)
        | dict(layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 6)
        | dict(linear_num_key_heads=4, linear_num_value_heads=8)
        | dict(linear_key_head_dim=64, linear_value_head_dim=64),
    ),
}


def _peak(folder: Path, context: int, kv_bits: int | None) -> int:
    checkpoint = Checkpoint.open(folder, cache_bits=cache_bits(kv_bits, None, None))
    generator = Generator.open(checkpoint, Sampling(-1), guessing="auto", context=context)
    generator.complete(np.random.default_rng(0).integers(4, 260, context - 16).tolist())
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return resident if kernels.on_cpu() else mx.get_peak_memory()


def _write(folder: Path, name: str) -> Path:
    kind, sizes = SHAPES[name]
    return seeded.write_model(folder, seeded.family_config(kind, **_SIZES | sizes), mx.bfloat16)


def trials(args: argparse.Namespace) -> Iterator[Row]:
    use = dict(context=args.context, kv_bits=args.kv_bits)
    for name in args.only or SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            source, output = (
                in_a_new_process(_write, Path(scratch, "in"), name),
                Path(scratch, "out"),
            )
            plan = in_a_new_process(
                mlx_hadamard.convert, source, output, dry_run=True, bits=5, **use
            )
            fit = int(1.05 * plan.run_memory_bytes)
            quick = dict(
                effort="fast", calibration=[seeded.CHAT_TEMPLATE * 9], calibration_tokens=128
            )
            made = in_a_new_process(mlx_hadamard.convert, source, output, fit=fit, **use, **quick)
            peak = in_a_new_process(_peak, output, *use.values())
        sizes = {"fit_mb": fit / 1e6, "weights_mb": made.bytes / 1e6, "peak_mb": peak / 1e6}
        yield {"shape": name, "bpw": made.bits_per_weight, **sizes, "share": peak / fit}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHAPES)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--kv-bits", type=int)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    report(trials(args), args.json)


if __name__ == "__main__":
    main()
