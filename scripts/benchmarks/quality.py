"""KL from the original, of this package's conversions and of other quantizers', by one evaluator.

A recipe is a peer's name, or `convert`'s arguments: `bits=3`, `bpw=4.5,effort=best`. These can be
added, after a comma:

  embedding=whole         leave the embedding and the head unquantized, so that only the decoder
                          layers differ. `bpw` is then theirs alone
  embedding=4             for a peer: round them plainly, in place of its own default
  bpw=, low_bits=, high_bits=   for the peer `dynamic`
  size_of=Q4_K_M          for `convert`: within the size of that other recipe. `Q4_K_M+IQ3_M` makes
                          a row for each from one calibration, and gives each the time of all
  without=scales+solver   for `convert`: leave steps out

Outputs and results are kept in the work folder, and what is there is not made again.
"""

import argparse
import contextlib
import dataclasses
import json
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlx_hadamard import convert, kernels
from mlx_hadamard.checkpoint.files import weight_bytes, weight_files
from mlx_hadamard.checkpoint.headers import stored_tensors
from mlx_hadamard.conversion import pipeline
from mlx_hadamard.conversion.solve import plan
from mlx_hadamard.evaluate.perplexity import open_pair, read_windows
from mlx_hadamard.models.layers import EMBEDDINGS
from mlx_hadamard.text.windows import cut
from scripts.benchmarks.peers.quantizers import (
    END_TO_END,
    PEERS,
    PLAIN,
    Peers,
    Settings,
    Sizes,
    swap_embeddings,
)
from scripts.measuring import Row, report, scores
from tests.support.precision import in_float32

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


_OWN_TEXT = {"effort", "seed", "quantize", "calibration", "calibration_tokens"}


def parse(recipe: str) -> tuple[str | None, dict[str, Any]]:
    """The peer's name, if it is a peer's, and the settings."""
    parts = recipe.split(",")
    peer = parts.pop(0) if parts[0] in PEERS else None
    if not all("=" in part for part in parts):
        sys.exit(f"{recipe} is neither a peer nor a list of settings such as bits=3.")
    settings = dict(part.split("=", 1) for part in parts)
    for key, value in settings.items():
        with contextlib.suppress(ValueError):
            settings[key] = json.loads(value)
    return peer, settings


def _without_embeddings(vocabulary: int) -> Any:
    quantizable = plan._quantizable

    def inside(layer: nn.Module) -> bool:
        looked_up = isinstance(layer, EMBEDDINGS)
        return quantizable(layer) and not looked_up and len(layer.weight) != vocabulary

    return mock.patch.object(plan, "_quantizable", inside)


def members(recipe: str) -> list[str]:
    """A recipe for each size that this one has."""
    others = parse(recipe)[1].get("size_of", "")
    return [recipe.replace(f"size_of={others}", f"size_of={x}") for x in others.split("+")]


def make_ours(peers: Peers, folder: Path, settings: dict[str, Any]) -> None:
    with contextlib.ExitStack() as stack:
        # The card's figure for stock rounding is no part of the quantizer's time.
        stack.enter_context(mock.patch.object(pipeline, "score_stock", lambda *_: None))
        for step in filter(None, settings.pop("without", "").split("+")):
            for name, stand_in in WITHOUT[step].items():
                module, _, function = f"mlx_hadamard.{name}".rpartition(".")
                stack.enter_context(mock.patch.object(sys.modules[module], function, stand_in))
        if settings.get("embedding") == "whole":
            del settings["embedding"]
            stack.enter_context(_without_embeddings(peers.source.layout.vocabulary))
            if "bpw" in settings:
                settings["bpw"] = peers.overall_bpw(settings["bpw"])
        made = convert(peers.model, folder, **settings)
    if isinstance(made, list):
        for each, recipe in zip(made, members(folder.name), strict=True):
            Path(each.path).rename(folder.with_name(recipe))


def _maker(recipe: str, peers: Peers, results: dict[str, Row]) -> Callable[[Path], Sizes | None]:
    """The text and the recipes that this one builds on are made here, before its clock starts."""
    peer, settings = parse(recipe)
    if peer is None:
        if others := settings.pop("size_of", None):
            for other in others.split("+"):
                make(other, peers, results)
            settings["size"] = [results[other]["bytes"] for other in others.split("+")]
        if not settings.keys() & _OWN_TEXT:
            settings |= dict(calibration=peers.calibration, effort=peers.settings.effort)
        return partial(make_ours, peers, settings=settings)
    if peer not in PLAIN:
        assert peers.text
    embedding = settings.pop("embedding", None)
    if embedding and (settings or peer in END_TO_END):
        if embedding != "whole" or peer not in END_TO_END:
            sys.exit(f"{peer} cannot be run as {recipe}.")
        settings["whole_embeddings"] = True
    elif embedding:
        make(peer, peers, results)
        bits = None if embedding == "whole" else embedding
        return partial(swap_embeddings, peers, peers.work / peer, bits=bits)
    return kernels.recycling_buffers(8 << 30)(partial(PEERS[peer], peers, **settings))


def _keep(results: dict[str, Row], work: Path) -> None:
    (work / "results.json").write_text(json.dumps(results, indent=1))


def _sizes(peers: Peers, folder: Path, sizes: Sizes | None) -> Row:
    size = sum(sizes.values()) if sizes else weight_bytes(folder)
    sizes = sizes or {name: x.size for name, x in stored_tensors(weight_files(folder)).items()}
    in_blocks = sum(count for name, count in sizes.items() if peers.source.layout.stage_of(name))
    return {
        "bytes": size,
        "bpw": 8 * size / peers.source.parameters,
        "bpw_in_blocks": 8 * in_blocks / peers.block_parameters,
    }


def make(recipe: str, peers: Peers, results: dict[str, Row]) -> None:
    folders = [peers.work / member for member in members(recipe)]
    if all(folder.name in results and folder.exists() for folder in folders):
        return
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)  # a peer was stopped as it wrote
    with contextlib.redirect_stdout(sys.stderr):
        maker = _maker(recipe, peers, results)
        began, sizes = time.perf_counter(), maker(peers.work / recipe)
    took = time.perf_counter() - began
    for folder in folders:
        results[folder.name] = _sizes(peers, folder, sizes) | {"seconds": took}
    _keep(results, peers.work)


def chat_windows(text: Path, tokenizer: TokenizerWrapper, count: int) -> np.ndarray:
    """WikiText as chats: the user asks about each heading, and its first paragraph answers."""
    tokens: list[int] = []
    sections = re.findall(r"^ (?:= )+(.+?)(?: =)+ \n \n ([^=\n].+)", text.read_text("utf-8"), re.M)
    for heading, paragraph in sections:
        turns = ("user", f"Tell me about this: {heading}"), ("assistant", paragraph.strip())
        tokens += tokenizer.apply_chat_template([dict(role=r, content=c) for r, c in turns])
    return cut(np.array(tokens), CONTEXT, [])[:count]


def rows(args: argparse.Namespace, peers: Peers) -> Iterator[Row]:
    work, saved = peers.work, peers.work / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for recipe in args.recipes:
        make(recipe, peers, results)
    recipes = [member for recipe in args.recipes for member in members(recipe)]

    checkpoints, tokenizer = open_pair(args.model, None, False)
    kl, perplexity = ("chat_kl", "chat_perplexity") if args.chat else ("kl", "perplexity")
    if args.windows and (new := [recipe for recipe in recipes if kl not in results[recipe]]):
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
        _keep(results, work)
    yield {"recipe": "original", **results.get("original", {})}
    for recipe in recipes:
        row, alike = results[recipe], ",embedding=whole" * ("embedding=whole" in recipe)
        stock = results.get(f"rounding{alike}", {}).get(kl)
        yield {
            "recipe": recipe,
            **row,
            **({"ratio": row[kl] / stock} if stock and kl in row else {}),
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"Peers: {', '.join(PEERS)}.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model")
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--text", type=Path, required=True, help="wiki.test.raw, for the docs")
    parser.add_argument("--work", type=Path, required=True, help="one for each text and --effort")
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
    for recipe in args.recipes:
        parse(recipe)  # a slip in the last should not show only after hours
    peers = Peers(args.model, Settings(*(getattr(args, field.name) for field in fields)), work)
    report(rows(args, peers), args.json)


if __name__ == "__main__":
    main()
