"""KL from the original, of this package's conversions and of other quantizers', by one evaluator.

A recipe is a peer's name, or `convert`'s arguments: `bits=3`, `bpw=4.5,effort=best`. Among those,
`without=scales+solver` leaves steps out. Outputs and results are kept in the work folder, and what
is there is not made again.
"""

import argparse
import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from measuring import Row, in_float32, report, scores, seconds
from mlx_hadamard import convert, kernels
from mlx_hadamard.checkpoint.files import weight_bytes
from mlx_hadamard.evaluate.perplexity import open_pair, read_windows
from mlx_hadamard.text.windows import cut
from peers import PEERS, Peers, Settings

CONTEXT = 1024


def _plain_range(target: mx.array, bits: int, dtype: mx.Dtype) -> tuple[mx.array, ...]:
    ranges = mx.quantize(target.astype(dtype), target.shape[-1], bits)[1:]
    return tuple(x.astype(mx.float32) for x in ranges)


# What stands in for each step that an ablation leaves out.
WITHOUT = {
    "distillation": {"conversion.refine.selection.distill": lambda *_, **__: []},
    "scales": {
        "conversion.rotation.groups.balancing_scales": lambda x, *_: mx.ones(x.shape, mx.float16)
    },
    "solver": {
        "conversion.solve.groups.factorize": lambda *_: None,
        "quant.codecs.affine.candidate_ranges": _plain_range,
    },
}


def settings_of(recipe: str) -> dict[str, Any]:
    settings = dict(pair.split("=") for pair in recipe.split(","))
    for key, value in settings.items():
        with contextlib.suppress(ValueError):
            settings[key] = json.loads(value)
    return settings


def make(recipe: str, peers: Peers, folder: Path) -> None:
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if recipe in PEERS:
            with kernels.recycling_buffers(8 << 30):
                return PEERS[recipe](peers, folder)
        settings = settings_of(recipe)
        for step in filter(None, settings.pop("without", "").split("+")):
            for name, stand_in in WITHOUT[step].items():
                module, _, function = f"mlx_hadamard.{name}".rpartition(".")
                stack.enter_context(mock.patch.object(sys.modules[module], function, stand_in))
        convert(peers.model, folder, **settings)
    return None


def chat_windows(text: Path, tokenizer: TokenizerWrapper, count: int) -> np.ndarray:
    """WikiText as chats: the user asks about each heading, and its first paragraph answers."""
    tokens: list[int] = []
    sections = re.findall(r"^ (?:= )+(.+?)(?: =)+ \n \n ([^=\n].+)", text.read_text("utf-8"), re.M)
    for heading, paragraph in sections:
        turns = ("user", f"Tell me about this: {heading}"), ("assistant", paragraph.strip())
        tokens += tokenizer.apply_chat_template([dict(role=r, content=c) for r, c in turns])
    return cut(np.array(tokens), CONTEXT, [])[:count]


def rows(args: argparse.Namespace, peers: Peers, work: Path) -> Iterator[Row]:
    saved = work / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for recipe in (recipe for recipe in args.recipes if not (work / recipe).exists()):
        if recipe in PEERS and not recipe.startswith(("rounding", "mixed")):
            assert peers.text  # sampled before the clock starts
        took = seconds(lambda: make(recipe, peers, work / recipe))  # noqa: B023
        size = weight_bytes(work / recipe)
        results[recipe] = {"bpw": 8 * size / peers.source.parameters, "seconds": took}
        saved.write_text(json.dumps(results, indent=1))

    checkpoints, tokenizer = open_pair(args.model, None, False)
    kl, perplexity = ("chat_kl", "chat_perplexity") if args.chat else ("kl", "perplexity")
    if args.windows and (new := [recipe for recipe in args.recipes if kl not in results[recipe]]):
        if args.chat:
            windows = chat_windows(args.text, tokenizer, args.windows)
        else:
            windows = read_windows(
                checkpoints, tokenizer, text=args.text, context=CONTEXT, windows=args.windows
            )
        names = args.model, *(work / recipe for recipe in new)
        original, *found = scores(list(map(in_float32, names)), windows)
        results.setdefault("original", {})[perplexity] = original[1]
        for recipe, pair in zip(new, found, strict=True):
            results[recipe] |= dict(zip((kl, perplexity), pair, strict=True))
        saved.write_text(json.dumps(results, indent=1))
    yield {"recipe": "original", **results.get("original", {})}
    stock = results.get("rounding", {}).get(kl)
    for recipe in args.recipes:
        row = results[recipe]
        yield {
            "recipe": recipe,
            **row,
            **({"ratio": row[kl] / stock} if stock and kl in row else {}),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Peers: {', '.join(PEERS)}.")
    parser.add_argument("model")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--text", type=Path, required=True, help="wiki.test.raw, for the docs")
    parser.add_argument("--work", type=Path, required=True, help="one for each text")
    parser.add_argument("--windows", type=int, default=16, help="of 1024 tokens; 0 only converts")
    parser.add_argument("--chat", action="store_true", help="score the text as chats")
    parser.add_argument("--json", action="store_true")
    fields = dataclasses.fields(Settings)
    for field in fields:
        parser.add_argument(
            f"--{field.name}".replace("_", "-"), type=field.type, default=field.default
        )
    args = parser.parse_args()
    work = args.work / Path(args.model).name
    work.mkdir(parents=True, exist_ok=True)
    peers = Peers(args.model, Settings(*(getattr(args, field.name) for field in fields)))
    report(rows(args, peers, work), args.json)


if __name__ == "__main__":
    main()
