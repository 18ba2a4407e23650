"""Finds out, for any architecture, which layers read the same input.

It runs the model once on a few tokens. MLX is lazy, so nothing is computed and no weight is read.
"""

import io
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..models.intercept import ROTATABLE, TABLES, Handler, intercept
from ..portable import extend


@dataclass(frozen=True)
class Survey:
    groups: list[tuple[str, ...]]  # layers that are called, by the input that they share
    blocks: dict[str, int]  # how often each decoder block is called, in order of first call
    read_directly: set[str]  # layers whose weight the architecture also uses without calling them
    vocabulary: int


class _CountedTable(nn.Module):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._lookups += 1
        return super().__call__(*args, **kwargs)


def _uses(result: mx.array, weights: list[mx.array]) -> list[int]:
    """How many operations read each weight on the way to `result`."""
    graph = io.StringIO()
    mx.export_to_dot(graph, result, **{f"weight_{i}": x for i, x in enumerate(weights)})
    edges = Counter(re.findall(r'"weight_(\d+)" ->', graph.getvalue()))
    return [edges[str(i)] for i in range(len(weights))]


def survey(model: nn.Module) -> Survey:
    """`model` is spent afterwards."""
    inputs: dict[str, list[mx.array]] = defaultdict(list)  # held, so that no id is used twice
    blocks: dict[str, int] = defaultdict(int)

    def watch_layer(path: str) -> Handler:
        def handler(call: Handler, x: mx.array, *args: Any, **kwargs: Any) -> Any:
            inputs[path].append(x)
            return call(x, *args, **kwargs)

        return handler

    def watch_block(path: str) -> Handler:
        def handler(call: Handler, *args: Any, **kwargs: Any) -> Any:
            blocks[path] += 1
            return call(*args, **kwargs)

        return handler

    decoder = {id(block) for block in model.layers}
    layers: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if id(module) in decoder:
            intercept(module, watch_block(path))
        elif type(module) in ROTATABLE:
            intercept(module, watch_layer(path))
            layers[path], module._lookups = module, 0
            module.weight = mx.zeros_like(module.weight)  # its own array, even if two layers share
            if isinstance(module, TABLES):
                extend(module, _CountedTable)
    logits = model(mx.zeros((1, 2), mx.int32))
    uses = _uses(logits, [layer.weight for layer in layers.values()])
    read_directly = {
        path
        for (path, layer), count in zip(layers.items(), uses, strict=True)
        if count > len(inputs.get(path, ())) + layer._lookups
    }

    groups: dict[object, list[str]] = defaultdict(list)
    for path, seen in inputs.items():
        groups[path.rpartition(".")[0], *map(id, seen)].append(path)
    return Survey(
        [tuple(paths) for paths in groups.values()], dict(blocks), read_directly, logits.shape[-1]
    )
