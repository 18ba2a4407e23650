"""Whole models on a GPU, each figure beside its peer's from the same run. Weights are seeded.

Each part has a process of its own, so that none inherits the buffers and CUDA graphs of another.
"""

import argparse
import copy
import gc
import itertools
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import KVCache, QuantizedKVCache, make_prompt_cache

from mlx_hadamard import kernels
from mlx_hadamard.cache.packed import RotatedKVCache
from mlx_hadamard.checkpoint.building import build
from mlx_hadamard.doctor.installation import device_name
from mlx_hadamard.kernels import selfcheck
from mlx_hadamard.models.acceleration import accelerate
from scripts import shapes
from scripts.measuring import Row, decode_rate, in_a_new_process, medians, report, seconds

LLAMA = shapes.LLAMA_3_8B | {"max_position_embeddings": 16384}
PROMPT = 512
STEPS = 256  # in so many, mlx-lm grows its cache once, and frees its spare buffers once
REPEATS = 3


def some_tokens(count: int) -> mx.array:
    return mx.random.randint(0, 32000, (count,), key=mx.random.key(count))


def ours(config: shapes.Config) -> nn.Module:
    return accelerate(*shapes.rotated(config, shapes.packed_weights(config)))


def one_sequence(model: nn.Module) -> Callable[[], float]:
    cache, tokens = make_prompt_cache(model), some_tokens(PROMPT)
    model(tokens[None, :-1], cache=cache)
    mx.eval([layer.state for layer in cache])
    return lambda: decode_rate(model, tokens[-1:], STEPS, copy.deepcopy(cache))


def several_sequences(model: nn.Module, count: int) -> float:
    generator = BatchGenerator(model, max_tokens=STEPS + 9, prefill_batch_size=count)
    generator.insert([some_tokens(PROMPT - row).tolist() for row in range(count)])
    generator.next_generated()
    rate = count * STEPS / seconds(lambda: [generator.next_generated() for _ in range(STEPS)])
    generator.close()
    return rate


def prefill_rate(model: nn.Module) -> float:
    def read() -> None:  # as mlx-lm's loop does, which leaves the head for the last token
        cache = make_prompt_cache(model)
        model(some_tokens(2048)[None], cache=cache)
        mx.eval([layer.state for layer in cache])

    return 2048 / seconds(read)


def compared(what: str, trials: dict[str, Callable[[], float]]) -> Row:
    """The ratio is of the first to the second."""
    rates = medians(trials, REPEATS)
    first, second, *_ = rates.values()
    return {"what": f"{what}, tokens/s", **rates, "ratio": first / second}


def both_phases(name: str, models: dict[str, nn.Module]) -> Iterator[Row]:
    yield compared(f"{name} decode", {key: one_sequence(model) for key, model in models.items()})
    yield compared(f"{name} prefill", {k: partial(prefill_rate, m) for k, m in models.items()})


def beside_stock(name: str) -> Iterator[Row]:
    weights = shapes.packed_weights(config := shapes.MODELS[name])
    fast = accelerate(*shapes.rotated(config, weights))
    yield from both_phases(name, {"ours": fast, "stock": build(config, weights)})


def trellis() -> Iterator[Row]:
    """3-bit trellis codes beside this package's own 4-bit affine weights."""
    weights, records = shapes.trellis_weights(LLAMA, 6)
    mx.eval(weights)
    files = sum(x.nbytes for x in weights.values())
    before = mx.get_active_memory() - files
    coded = accelerate(*shapes.rotated(LLAMA, weights, records))
    del weights
    decode_rate(coded, some_tokens(8), 4)
    gc.collect()
    yield {"what": "trellis, memory over files", "ratio": (mx.get_active_memory() - before) / files}
    yield from both_phases("Llama-3-8B", {"trellis": coded, "affine": ours(LLAMA)})
    mixture = shapes.MODELS["Qwen3-30B-A3B"]
    coded = accelerate(*shapes.rotated(mixture, *shapes.trellis_weights(mixture, 6)))
    yield from both_phases("Qwen3-30B-A3B", {"trellis": coded, "affine": ours(mixture)})


def step_seconds(model: nn.Module, count: int) -> float:
    """Of a step of so many tokens, each waited for, as when guesses are checked."""
    cache, tokens = make_prompt_cache(model), some_tokens(PROMPT)[None]
    mx.eval(model(tokens, cache=cache), model(tokens[:, :count], cache=cache))
    steps = [seconds(lambda: mx.eval(model(tokens[:, :count], cache=cache))) for _ in range(25)]
    return statistics.median(steps)


def steps() -> Iterator[Row]:
    for name, coded in itertools.product(("Llama-3-8B", "Qwen3.5-9B"), (False, True)):
        config = shapes.MODELS[name]
        weights = shapes.trellis_weights(config, 6) if coded else (shapes.packed_weights(config),)
        model = accelerate(*shapes.rotated(config, *weights))
        found = medians({str(n): partial(step_seconds, model, n) for n in (4, 1)}, REPEATS)
        what = f"{name}, {'trellis' if coded else 'affine'}, ms for a step of so many tokens"
        yield {
            "what": what,
            **{n: 1e3 * x for n, x in found.items()},
            "ratio": found["4"] / found["1"],
        }


def batches() -> Iterator[Row]:
    model = ours(LLAMA)
    trials = {"8": partial(several_sequences, model, 8), "1": one_sequence(model)}
    trials |= {str(count): partial(several_sequences, model, count) for count in (2, 16)}
    yield compared("sequences at once", trials)


class PeerCache(QuantizedKVCache):
    """mlx-lm's own raises an error on CUDA, where MLX's quantized matmul takes no slices."""

    def keys_and_values(self) -> Any:
        return tree_map(mx.contiguous, super().keys_and_values())


def caches() -> Iterator[Row]:
    """Decoding after 8,000 tokens. Every cache is filled from one precise prefill."""
    model, tokens = ours(LLAMA), some_tokens(8001)
    precise = make_prompt_cache(model)
    for piece in mx.split(tokens[:-1], 4):
        model(piece[None], cache=precise)
        mx.eval([layer.state for layer in precise])

    def rate(kind: Callable[[], Any]) -> float:
        cache = [kind() for _ in precise]
        for layer, full in zip(cache, precise, strict=True):
            layer.update_and_fetch(*full.keys_and_values())
        mx.eval([layer.state for layer in cache])
        mx.clear_cache()  # as mlx-lm does after a prompt
        return decode_rate(model, tokens[-1:], 2 * STEPS, cache)  # so as to free a growth's buffers

    kinds = {"rotated 4-bit": partial(RotatedKVCache, 4, 4), "16-bit": KVCache}
    kinds["mlx-lm 4-bit"] = partial(PeerCache, 64, 4)
    yield compared("decode at 8k", {name: partial(rate, kind) for name, kind in kinds.items()})


def _until_the_first_token() -> float:
    model, config = shapes.rotated(LLAMA, shapes.packed_weights(LLAMA))
    mx.eval(model.parameters())
    return seconds(lambda: next(generate_step(some_tokens(32), accelerate(model, config))))


def starting() -> Iterator[Row]:
    """From loaded weights. The first process finds only what earlier parts have compiled."""
    times = {f"{n} process": in_a_new_process(_until_the_first_token) for n in ("first", "second")}
    yield {"what": "seconds to the first token", **times}


def _rows_of(part: Callable[[], Iterator[Row]]) -> list[Row]:
    rows = list(part())
    return rows + [{"failed self-check": failure} for failure in selfcheck.failures]


def main() -> None:
    parts = {"starting": starting} | {name: partial(beside_stock, name) for name in shapes.MODELS}
    parts |= {"trellis": trellis, "steps": steps, "batches": batches, "caches": caches}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if kernels.on_cpu():
        parser.error("MLX finds no GPU.")

    def rows() -> Iterator[Row]:
        yield {"device": device_name(), "mlx": mx.__version__}
        for name in args.only:
            yield from in_a_new_process(_rows_of, parts[name])

    report(rows(), args.json)


if __name__ == "__main__":
    main()
