"""Finds out, for any architecture, which layers read the same input.

It runs the model once on a few tokens. MLX is lazy, so nothing is computed and no weight is read.
"""

import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from ...models.hooks import Hook, borrowed, hooked
from ...models.layers import EMBEDDINGS, EXPERTS, ROTATABLE, matrix_of


@dataclass(frozen=True)
class Trace:
    shapes: dict[str, tuple[int, ...]]  # of the weight of each layer that could be rotated
    groups: list[tuple[str, ...]]  # layers that are called, by the input that they share
    decoder_layers: dict[str, int]  # how often each is called, in order of first call
    read_directly: set[str]  # layers whose weight the architecture also uses without calling them
    chained: bool  # each decoder layer runs once, and only the next one reads what it gives
    # By decoder layer, the places in its result that nothing reads, such as Gemma 4's keys.
    unread_results: dict[str, set[str]]
    experts_per_token: dict[str, int]  # by the path of each stack of experts that is called
    width: int
    batch_axis: int  # of the stream. Gemma 3n has several streams, along the first axis.
    vocabulary: int

    @property
    def stages(self) -> list[str]:
        """The decoder layers, and last an empty path for all that lies outside them."""
        return [*self.decoder_layers, ""]

    @property
    def widest(self) -> int:
        """The most columns of any layer."""
        return max((shape[-1] for shape in self.shapes.values()), default=1)

    @property
    def head(self) -> str | None:
        """The path of the layer that makes the logits."""
        called = (path for group in self.groups for path in group if not self.stage_of(path))
        return next((path for path in called if self.shapes[path][0] == self.vocabulary), None)

    def values(self, paths: Iterable[str]) -> int:
        """How many values these layers read and give for one token."""
        return sum(sum(self.shapes[p][-2:]) * self.experts_per_token.get(p, 1) for p in paths)

    def paths(self, stage: str) -> list[str]:
        return [path for path in self.shapes if self.stage_of(path) == stage]

    def stage_of(self, path: str) -> str:
        while path and path not in self.decoder_layers:
            path = path.rpartition(".")[0]
        return path


def _uses(result: mx.array, arrays: list[mx.array]) -> list[int]:
    """How many operations read each array on the way to `result`."""
    graph = io.StringIO()
    mx.export_to_dot(graph, result, **{f"watched_{i}": x for i, x in enumerate(arrays)})
    edges = Counter(re.findall(r'"watched_(\d+)" ->', graph.getvalue()))
    return [edges[str(i)] for i in range(len(arrays))]


def _dense_shape(layer: nn.Module) -> tuple[int, ...]:
    return *layer.weight.shape[:-2], *matrix_of(layer).shape


class _Watcher:
    def __init__(self) -> None:
        self.inputs: dict[str, list[mx.array]] = defaultdict(list)  # held, so that ids stay unique
        self.lookups: Counter[str] = Counter()
        self.first_others: dict[str, Any] = {}  # a layer's arguments after its input
        self.decoder_layers: Counter[str] = Counter()
        self.links: list[tuple[Any, Any]] = []  # what each decoder layer took and gave
        self.results: dict[str, list[tuple[str, mx.array]]] = defaultdict(list)  # each by its place

    def linear(self, path: str, call: Hook, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        self.inputs[path].append(x)
        self.first_others.setdefault(path, (*args, *kwargs.values()))
        return call(x, *args, **kwargs)

    def lookup(self, path: str, call: Hook, *args: Any, **kwargs: Any) -> Any:
        self.lookups[path] += 1
        return call(*args, **kwargs)

    def decoder_layer(self, path: str, call: Hook, *args: Any, **kwargs: Any) -> Any:
        self.decoder_layers[path] += 1
        x = args[0] if args and isinstance(args[0], mx.array) else None
        # Inside the layer it is another array, so any second use of x lies outside.
        result = call(*args, **kwargs) if x is None else call(-x, *args[1:], **kwargs)
        result = tree_map(lambda y: -y if isinstance(y, mx.array) else y, result)  # likewise
        self.links.append((x, result))
        self.results[path] += [x for x in tree_flatten(result) if isinstance(x[1], mx.array)]
        return result

    def unread_results(self, logits: mx.array) -> dict[str, set[str]]:
        results = [(path, *result) for path, each in self.results.items() for result in each]
        uses = _uses(logits, [y for *_, y in results])
        read = {(path, place) for (path, place, _), n in zip(results, uses, strict=True) if n}
        return {
            path: {place for place, _ in each if place and (path, place) not in read}
            for path, each in self.results.items()
        }

    def chained(self, logits: mx.array) -> bool:
        results = [result for _, result in self.links]
        if max(self.decoder_layers.values(), default=0) != 1 or not all(
            isinstance(y, mx.array) for y in results
        ):
            return False
        passed_on = all(x is y for (x, _), y in zip(self.links[1:], results, strict=False))
        return (
            passed_on and self.links[0][0] is not None and set(_uses(logits, results[:-1])) <= {1}
        )


def trace(model: nn.Module) -> Trace:
    watcher, decoder = _Watcher(), {id(layer) for layer in model.layers}
    modules = dict(model.named_modules())
    layers = {path: module for path, module in modules.items() if type(module) in ROTATABLE}
    hooks = [(layer, partial(watcher.linear, path)) for path, layer in layers.items()]
    hooks += [
        (m, partial(watcher.decoder_layer, p)) for p, m in modules.items() if id(m) in decoder
    ]
    lookups = [
        (m, partial(watcher.lookup, p)) for p, m in layers.items() if isinstance(m, EMBEDDINGS)
    ]
    with borrowed(model), hooked(hooks, lookups):
        for layer in layers.values():
            layer.weight = mx.zeros_like(layer.weight)  # its own array, even if two layers share
        logits = model(mx.zeros((1, 2), mx.int32))
        uses = dict(zip(layers, _uses(logits, [x.weight for x in layers.values()]), strict=True))
        calls = {path: len(watcher.inputs.get(path, ())) + watcher.lookups[path] for path in layers}
        read_directly = {path for path in layers if uses[path] > calls[path]}

    groups: dict[object, list[str]] = defaultdict(list)
    for path, seen in watcher.inputs.items():
        groups[path.rpartition(".")[0], *map(id, seen)].append(path)
    stream = next((x.shape for x, _ in watcher.links if x is not None), (1, 0))
    return Trace(
        shapes={path: _dense_shape(layer) for path, layer in sorted(layers.items())},
        groups=[tuple(paths) for paths in groups.values()],
        decoder_layers=dict(watcher.decoder_layers),
        read_directly=read_directly,
        chained=watcher.chained(logits),
        unread_results=watcher.unread_results(logits),
        experts_per_token={
            path: others[0].size // 2
            for path, others in watcher.first_others.items()
            if isinstance(layers[path], EXPERTS)
        },
        width=stream[-1],
        batch_axis=int(stream[0] > 1),
        vocabulary=logits.shape[-1],
    )
