"""Decides which tensors are quantized, and on which grid."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.nn as nn

from ..kernels import Grid
from ..models.families import family_of
from ..models.intercept import EXPERTS, LINEARS, ROTATABLE
from .notes import Notes
from .recipe import GROUP_SIZES, Recipe
from .source import Source
from .stream import Stage

_ROUTER_NAMES = {"gate", "router", "shared_expert_gate", "wg"}


class Allotment(NamedTuple):
    """What a budget gives one layer."""

    bits: int
    group_size: int
    hot_rows: int


@dataclass(frozen=True)
class Plan:
    """By the path of each layer that is quantized."""

    grids: dict[str, Grid]
    inputs: dict[str, Grid]  # of those that round their input
    hot: dict[str, int]  # the number of hot rows, of those that have some


def _quantizable(module: nn.Module) -> bool:
    return isinstance(module, ROTATABLE) or hasattr(module, "to_quantized") or "scales" in module


def matrices(stage: Stage, notes: Notes) -> list[str]:
    """The layers to rotate and quantize. Routers stay: they are tiny, and an error there picks
    another expert."""
    for path in stage.read_directly & stage.modules.keys():
        notes.about(path, "Left as they are, because the architecture reads their weights itself")
    routed = any(isinstance(module, EXPERTS) for module in stage.modules.values())
    return sorted(
        path
        for path, module in stage.modules.items()
        if _quantizable(module)
        and path not in stage.read_directly
        and not (routed and _ROUTER_NAMES & set(path.split(".")))
    )


def grids(stage: Stage, grid: Grid, notes: Notes, allotted: dict[str, Grid]) -> dict[str, Grid]:
    """Each layer's grid: the one asked for, or the nearest whose groups divide its width."""
    sizes = GROUP_SIZES if grid.mode == "affine" else (grid.group_size,)
    chosen = {}
    for path in matrices(stage, notes):
        width = stage.weights[f"{path}.weight"].shape[-1]
        size = max((n for n in sizes if n <= grid.group_size and width % n == 0), default=None)
        if size is None:
            notes.about(path, f"Left unquantized, because no group size divides the width {width}")
            continue
        if size != grid.group_size and path not in allotted:
            notes.about(path, f"Quantized in groups of {size}, because the width is {width}")
        chosen[path] = allotted.get(path) or replace(grid, group_size=size)
    return chosen


def _input_grids(stage: Stage, grids: dict[str, Grid], bits: int | None) -> dict[str, Grid]:
    """How each layer of a block rounds its input. The head's stays precise."""
    chosen = {}
    for path, grid in grids.items() if bits and stage.path else ():
        if isinstance(stage.modules[path], (*LINEARS, *EXPERTS)):
            assert bits is not None
            width = stage.weights[f"{path}.weight"].shape[-1]
            if grid.mode in ("nvfp4", "mxfp8") and grid.bits == bits:
                chosen[path] = grid  # as `mx.qqmm` takes it
            elif width % 32 == 0:
                chosen[path] = Grid(bits, 32 if width % 64 else 64)
    return chosen


def plan(stage: Stage, recipe: Recipe, allotted: dict[str, Allotment], notes: Notes) -> Plan:
    given = {path: Grid(each.bits, each.group_size) for path, each in allotted.items()}
    chosen = grids(stage, recipe.grid, notes, given) if recipe.grid else {}
    hot = {path: each.hot_rows for path, each in allotted.items() if each.hot_rows}
    return Plan(chosen, _input_grids(stage, chosen, recipe.act_bits), hot)


def last_layer(source: Source, block: str) -> str | None:
    """The layer whose output is the last thing that `block` adds to the residual stream."""
    family = family_of(source.checkpoint.config)
    if family is None or family.mlp.post_norm or not source.layout.chained:
        return None
    path = f"{block}.{family.mlp.module}.{family.mlp.output}"
    return path if len(source.layout.shapes.get(path, ())) == 2 else None
