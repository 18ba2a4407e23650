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


def matrices(stage: Stage) -> list[str]:
    """The layers to rotate and quantize. Routers stay as they are: an error there picks another
    expert, and they are tiny."""
    routed = any(isinstance(module, EXPERTS) for module in stage.modules.values())
    return sorted(
        path
        for path, module in stage.modules.items()
        if _quantizable(module) and not (routed and _ROUTER_NAMES & set(path.split(".")))
    )


def grids(stage: Stage, grid: Grid, notes: Notes) -> dict[str, Grid]:
    """Each layer's grid: the one asked for, or the nearest whose groups divide the layer's width."""
    sizes = GROUP_SIZES if grid.mode == "affine" else (grid.group_size,)
    chosen = {}
    for path in matrices(stage):
        width = stage.weights[f"{path}.weight"].shape[-1]
        size = max((n for n in sizes if n <= grid.group_size and width % n == 0), default=None)
        if size is None:
            notes.about(path, f"Left unquantized, because no group size divides the width {width}")
            continue
        if size != grid.group_size:
            notes.about(path, f"Quantized in groups of {size}, because the width is {width}")
        chosen[path] = replace(grid, group_size=size)
    return chosen
