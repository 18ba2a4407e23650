"""Decides which tensors are quantized, and on which grid."""

from dataclasses import replace

import mlx.nn as nn

from ..kernels import Grid
from ..models.intercept import EXPERTS, ROTATABLE
from .notes import Notes
from .recipe import GROUP_SIZES
from .stream import Stage

_ROUTER_NAMES = {"gate", "router", "shared_expert_gate", "wg"}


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
