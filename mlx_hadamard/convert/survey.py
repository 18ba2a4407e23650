"""Finds out, for any architecture, which layers read the same input.

It runs the model once on a few tokens. MLX is lazy, so nothing is computed and no weight is read.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..models.intercept import ROTATABLE, Handler, intercept


@dataclass(frozen=True)
class Survey:
    groups: list[tuple[str, ...]]  # layers that are called, by the input that they share
    blocks: dict[str, int]  # how often each decoder block is called, in order of first call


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
    for path, module in model.named_modules():
        if id(module) in decoder:
            intercept(module, watch_block(path))
        elif type(module) in ROTATABLE:
            intercept(module, watch_layer(path))
    model(mx.zeros((1, 2), mx.int32))

    groups: dict[object, list[str]] = defaultdict(list)
    for path, seen in inputs.items():
        groups[path.rpartition(".")[0], *map(id, seen)].append(path)
    return Survey([tuple(paths) for paths in groups.values()], dict(blocks))
