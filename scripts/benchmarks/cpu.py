"""Decoding speed on the CPU beside llama.cpp's, and memory over 20 loads.

The weights are seeded. The SmolLM2 shapes need `pip install llama-cpp-python gguf`, which builds
llama.cpp for this processor.
"""

import argparse
import gc
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

from mlx_hadamard import backends, kernels, load
from mlx_hadamard.doctor.installation import device_name
from mlx_hadamard.engine.batching import Batch, Sequence
from mlx_hadamard.engine.sampling import Sampler, Sampling
from mlx_hadamard.kernels.drawing import Drawing
from mlx_hadamard.kernels.drawing import draw as plain_draw
from mlx_hadamard.models.acceleration import accelerate
from mlx_hadamard.program import interpreter
from scripts import shapes
from scripts.measuring import Row, decode_rate, medians, report, seconds

PROMPT = mx.arange(100, 108)
MODELS = {"SmolLM2-135M": (shapes.SMOLLM2_135M, 128), "SmolLM2-1.7B": (shapes.SMOLLM2_1_7B, 32)}


def generating_rate(model: nn.Module, count: int) -> float:
    """Through the loop of `generate` and `serve`."""
    text = Sequence(
        tokens=[100], cache=make_prompt_cache(model), held=0, longest=count + 9, end_tokens=(),
        sampler=Sampler(Sampling()), num_draft_tokens=0,
    )  # fmt: skip
    batch = Batch(model, text)
    return count / seconds(lambda: [batch.step() for _ in range(count)])


def decoding(name: str) -> Iterator[Row]:
    from scripts.benchmarks.peers.llama_decoding import VERSION, Peer, write_gguf

    config, count = MODELS[name]

    def ours(*weights: object) -> partial[float]:
        return partial(generating_rate, accelerate(*shapes.rotated(config, *weights)), count)

    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(path := Path(scratch, "model.gguf"), config)
        trials = {"4 bits": ours(shapes.packed_weights(config))}
        trials["llama.cpp"] = partial(Peer(path).rate, count)
        trials["in mlx-lm's loop"] = partial(decode_rate, trials["4 bits"].args[0], PROMPT, count)
        for bits in 3, 5, 6:
            trials[f"{bits} bits"] = ours(shapes.packed_weights(config, bits=bits))
        trials["groups of 32"] = ours(shapes.packed_weights(config, group_size=32))
        trials["trellis, 3 bits"] = ours(*shapes.trellis_weights(config, 6))
        rates = medians(trials, 11)
    ratio = rates["4 bits"] / rates["llama.cpp"]
    yield {"what": f"{name}, tokens/s", **rates, "ratio": ratio, "llama-cpp-python": VERSION}


def lowering(name: str) -> Iterator[Row]:
    """Four decoder layers with 32 experts each and a small head, in C and in the interpreter."""
    config = shapes.shortened(shapes.MODELS[name], 4) | dict(vocab_size=8192, num_experts=32)
    in_c = partial(
        generating_rate, accelerate(*shapes.rotated(config, shapes.packed_weights(config))), 16
    )
    in_python = mock.patch.object(backends, "run_layers", interpreter.run_layers)(lambda: in_c())
    rates = medians({"in C": in_c, "interpreted": in_python}, 5)
    yield {"what": f"{name}, tokens/s", **rates, "ratio": rates["in C"] / rates["interpreted"]}


def drawing(vocabulary: int) -> Iterator[Row]:
    mx.eval(logits := 3 * mx.random.normal((vocabulary,), key=mx.random.key(0)))

    def milliseconds(draw: Callable[..., object]) -> float:
        return 1e3 * seconds(lambda: mx.eval(draw(logits, Drawing(0.7, top_p=0.9), 0)))

    ways = {"in C": partial(milliseconds, kernels.draw), "MLX": partial(milliseconds, plain_draw)}
    yield {"what": f"top-p of {vocabulary:,} tokens, ms", **medians(ways, 9)}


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
    parts = {name: partial(decoding, name) for name in MODELS}
    parts |= {name: partial(lowering, name) for name in ("Qwen3-30B-A3B", "Qwen3.5-35B-A3B")}
    parts["drawing"] = partial(drawing, 248_320)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--reload", type=Path, help="a converted model, to load 20 times")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    def rows() -> Iterator[Row]:
        yield {"device": device_name()}
        if args.reload:
            yield reloading(args.reload)
        for name in args.only:
            yield from parts[name]()

    report(rows(), args.json)


if __name__ == "__main__":
    main()
