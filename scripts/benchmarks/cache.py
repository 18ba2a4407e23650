"""KL from the original with a packed cache, beside mlx-lm's, and with rounded activations."""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, QuantizedKVCache, make_prompt_cache

from mlx_hadamard import convert, load
from mlx_hadamard.cache.packed import FIRST, RECENT, STEP, RotatedKVCache, packing_points
from mlx_hadamard.evaluate.perplexity import open_pair, read_windows
from scripts.measuring import Row, report, scores

CONTEXT = 2048


def _rounded(x: mx.array) -> mx.array:
    return mx.dequantize(*mx.quantize(x, 64, 4))


class PeerCache(KVCache):
    """The values that mlx-lm's 4-bit cache holds. Its own attention takes minutes on a CPU."""

    def update_and_fetch(self, *new: mx.array) -> Any:
        return super().update_and_fetch(*map(_rounded, new))


class SparingPeerCache(KVCache):
    """mlx-lm's rounding, of only those tokens that this package's cache has packed by then."""

    def update_and_fetch(self, *new: mx.array) -> Any:
        end = FIRST + max(self.offset - FIRST - RECENT, 0) // STEP * STEP
        sides = super().update_and_fetch(*new)
        if end == FIRST:
            return sides
        parts = (mx.split(x, [FIRST, end], axis=2) for x in sides)
        return tuple(mx.concatenate([a, _rounded(b), c], axis=2) for a, b, c in parts)


def with_peer_cache(name: str, sparing: bool = False) -> Any:
    model = load(name)[0]

    def logits(tokens: mx.array, cache: None) -> mx.array:
        own = [(SparingPeerCache if sparing else PeerCache)() for _ in model.layers]
        runs = mx.split(tokens, packing_points(0, tokens.shape[1]) if sparing else [], axis=1)
        found = []
        for run in runs:
            found.append(model(run, cache=own))
            mx.eval(found[-1])
        return mx.concatenate(found, axis=1)

    return logits


def sizes(model: nn.Module) -> Iterator[Row]:
    """Of one layer's cache, when its keys and values come in 16 bits."""
    cache = make_prompt_cache(model)
    model(mx.zeros((1, 1), mx.int32), cache=cache)
    _, heads, _, size = cache[0].keys.shape
    for tokens in CONTEXT, 8192:
        x = mx.random.normal((1, heads, tokens, size)).astype(mx.bfloat16)
        caches = KVCache(), QuantizedKVCache(64, 4), RotatedKVCache(4, 4)
        for each in caches:
            each.update_and_fetch(x, x)
        precise, peer, ours = (each.nbytes for each in caches)
        yield {
            "what": f"bytes at {tokens} tokens",
            "of_16_bits": ours / precise,
            "of_peer": ours / peer,
        }


def caches(name: str, _: Path, __: str) -> dict[str, Any]:
    ours = {f"{bits}-bit cache": load(name, kv_bits=bits)[0] for bits in (4, 3, 2)}
    ours["8-bit keys, 4-bit values"] = load(name, key_bits=8, value_bits=4)[0]
    theirs = {
        "mlx-lm's 4-bit cache": with_peer_cache(name),
        "mlx-lm's 4-bit cache, the same tokens precise": with_peer_cache(name, sparing=True),
    }
    return theirs | ours


def activations(name: str, work: Path, effort: str) -> dict[str, Any]:
    models = {}
    for label, kv_bits, settings in (
        ("W4", None, {}),
        ("W4 A8", None, {"act_bits": 8}),
        ("W4 A4 KV4", 4, {"act_bits": 4}),
        ("W4 A4, mlx-lm's KV4, no rotation", None, {"act_bits": 4, "rotation": "none"}),
    ):
        if not (folder := work / f"{label}, {effort}").exists():
            with warnings.catch_warnings(action="ignore"):
                convert(name, folder, effort=effort, **settings)
        plain = "rotation" in settings
        models[label] = with_peer_cache(str(folder)) if plain else load(folder, kv_bits=kv_bits)[0]
    return models


def main() -> None:
    parts = {part.__name__: part for part in (caches, activations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True, help="wiki.test.raw, for the docs")
    parser.add_argument("--work", type=Path, required=True, help="keeps the converted models")
    parser.add_argument("--windows", type=int, default=2, help=f"of {CONTEXT} tokens")
    parser.add_argument("--effort", default="default")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    work, models = args.work / Path(args.model).name, {}
    for part in args.only:
        models |= parts[part](args.model, work, args.effort)
    pair, original = open_pair(args.model, None, False), load(args.model)[0]
    windows = read_windows(*pair, text=args.text, context=CONTEXT, windows=args.windows)
    found = zip(("original", *models), scores([original, *models.values()], windows), strict=True)
    rows = [{"what": label, "kl": kl, "perplexity": value} for label, (kl, value) in found]
    report([*sizes(original), *rows], args.json)


if __name__ == "__main__":
    main()
