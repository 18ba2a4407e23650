"""Speed on a GPU, each figure beside its peer's from the same run. Weights are seeded."""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import KVCache, QuantizedKVCache, make_prompt_cache

import seeded
import shapes
from gpu_operations import copy_bytes_per_second, error, fused_kernels, matmuls, matvecs, solver
from measuring import Row, decode_rate, medians, report, seconds
from mlx_hadamard import convert, kernels
from mlx_hadamard.checkpoint.building import build, dense_weights
from mlx_hadamard.kernels.installation import device_name
from mlx_hadamard.kvcache.cache import RotatedKVCache
from mlx_hadamard.models.acceleration import accelerate


def prefill_rate(model: nn.Module, tokens: mx.array) -> float:
    def read() -> None:  # as mlx-lm's loop does, which leaves the head for the last token
        cache = make_prompt_cache(model)
        model(tokens[None], cache=cache)
        mx.eval([layer.state for layer in cache])

    return len(tokens) / seconds(read)


def logits(model: nn.Module, tokens: mx.array) -> list[mx.array]:
    """Those of a prompt, and those of eight more tokens through the cache."""
    cache = make_prompt_cache(model)
    prompt = model(tokens[None, :-8], cache=cache)
    return [
        prompt,
        mx.concatenate([model(t[None, None], cache=cache) for t in tokens[-8:]], axis=1),
    ]


def model_speed(name: str, config: shapes.Config) -> Iterator[Row]:
    weights = shapes.packed_weights(config)
    models = {"stock": build(config, weights), "ours": accelerate(*shapes.rotated(config, weights))}
    tokens = mx.random.randint(0, config["vocab_size"], (2048,))
    rates = medians({k: partial(decode_rate, m, tokens[:512], 128) for k, m in models.items()}, 5)
    unread = () if config["tie_word_embeddings"] else ("model.embed_tokens",)
    read = sum(x.nbytes for key, x in tree_flatten(weights) if not key.startswith(unread))
    yield {
        "what": f"{name} decode, tokens/s", **rates, "ratio": rates["ours"] / rates["stock"],
        "bandwidth_limit": copy_bytes_per_second() / read,
    }  # fmt: skip
    rates = medians({key: partial(prefill_rate, m, tokens) for key, m in models.items()}, 5)
    yield {"what": f"{name} prefill, tokens/s", **rates, "ratio": rates["ours"] / rates["stock"]}


def trellis_speed(name: str, config: shapes.Config) -> Iterator[Row]:
    """3-bit trellis codes beside this package's own 4-bit affine weights."""
    weights, records = shapes.trellis_weights(config, 6)
    mx.eval(weights)
    files = sum(x.nbytes for x in weights.values())
    before = mx.get_active_memory() - files
    models = {"trellis": accelerate(*shapes.rotated(config, weights, records))}
    del weights
    tokens = mx.random.randint(0, config["vocab_size"], (2048,))
    decode_rate(models["trellis"], tokens[:8], 4)
    gc.collect()
    yield {
        "what": f"{name} trellis, memory over files",
        "ratio": (mx.get_active_memory() - before) / files,
    }
    models["affine"] = accelerate(*shapes.rotated(config, shapes.packed_weights(config)))
    for phase, rate in {
        "decode": lambda model: decode_rate(model, tokens[:512], 128),
        "prefill": lambda model: prefill_rate(model, tokens),
    }.items():
        rates = medians({key: partial(rate, model) for key, model in models.items()}, 5)
        yield {
            "what": f"{name} {phase}, tokens/s",
            **rates,
            "ratio": rates["trellis"] / rates["affine"],
        }


class PeerCache(QuantizedKVCache):
    """mlx-lm's own raises an error on CUDA, where MLX's quantized matmul takes no slices."""

    def keys_and_values(self) -> Any:
        return tree_map(mx.contiguous, super().keys_and_values())


def cache_speed() -> Iterator[Row]:
    """Decoding after 8,000 tokens. Every cache is filled from one precise prefill."""
    config = shapes.LLAMA_3_8B | {"max_position_embeddings": 16384}
    weights, tokens = shapes.packed_weights(config), mx.random.randint(0, 32000, (8001,))
    stock, ours = build(config, weights), accelerate(*shapes.rotated(config, weights))
    precise = make_prompt_cache(ours)
    for piece in mx.split(tokens[:-1], 4):
        ours(piece[None], cache=precise)
        mx.eval([layer.state for layer in precise])

    def rate(model: nn.Module, kind: Callable[[], Any]) -> float:
        cache = [kind() for _ in precise]
        for layer, full in zip(cache, precise, strict=True):
            layer.update_and_fetch(*full.keys_and_values())
        mx.eval([layer.state for layer in cache])
        return decode_rate(model, tokens[-1:], 128, cache)

    kinds = {"16-bit": KVCache, "mlx-lm 4-bit": partial(PeerCache, 64, 4)}
    kinds["rotated 4-bit"] = partial(RotatedKVCache, 4, 4)
    trials = {f"ours, {name}": partial(rate, ours, kind) for name, kind in kinds.items()}
    trials["stock, mlx-lm 4-bit"] = partial(rate, stock, kinds["mlx-lm 4-bit"])
    rates = medians(trials, 3)
    peer = max(rate for name, rate in rates.items() if "mlx-lm" in name)
    yield {"what": "decode at 8k, tokens/s", **rates, "ratio": rates["ours, rotated 4-bit"] / peer}


def parity() -> Iterator[Row]:
    """Both paths in bfloat16 against the same weights in float32: the cost of rounding."""
    for name, full in ("Llama-3-8B", shapes.LLAMA_3_8B), ("Gemma-3-4B", shapes.GEMMA_3_4B):
        config = full | {"num_hidden_layers": 6, "vocab_size": 32768}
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
        "llama": partial(model_speed, "Llama-3-8B", shapes.LLAMA_3_8B),
        "gemma": partial(model_speed, "Gemma-3-4B", shapes.GEMMA_3_4B),
        "matvecs": matvecs,
        "trellis": partial(trellis_speed, "Llama-3-8B", shapes.LLAMA_3_8B),
        "cache": cache_speed,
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
