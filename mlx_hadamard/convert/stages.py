"""Rotates and quantizes stage after stage, and writes the weights and the config."""

from pathlib import Path

import numpy as np

from ..kernels import Grid
from ..progress import Progress
from . import targets
from .folding import fold_scales
from .fusing import fuse_residual
from .notes import Notes
from .recipe import Recipe
from .rotation import OnlineRotation, groups_of
from .solve import quantize_group, refuse_overflow, stored
from .source import Source
from .stream import Stage, stream
from .writer import ShardWriter, write_config


def write_model(
    folder: Path,
    source: Source,
    recipe: Recipe,
    windows: np.ndarray,
    notes: Notes,
    progress: Progress,
) -> int:
    """Returns the size of the weight files in bytes."""
    if recipe.rotation == "fused":
        source = fuse_residual(source, recipe, notes)
    config, dtype = source.checkpoint.config, recipe.dtype or source.dtype
    shards, online = ShardWriter(folder), OnlineRotation(config, recipe)
    grids: dict[str, Grid] = {}

    def convert_stage(stage: Stage) -> None:
        refuse_overflow(stage)
        chosen = targets.grids(stage, recipe.grid, notes) if recipe.grid else {}
        groups = groups_of(stage, chosen if recipe.grid else targets.matrices(stage, notes))
        if recipe.rotation == "online":
            groups = online(stage, groups)
        elif recipe.rotation == "fused":
            groups = fold_scales(stage, groups, config, recipe)
        for group in groups if recipe.grid else ():
            quantize_group(stage, group, chosen, dtype, notes)
        grids.update(chosen)
        shards.add(stored(stage.weights, source.precise, dtype))

    stream(source, windows, convert_stage, progress)
    notes.summarize()
    write_config(folder, config, recipe, dtype, grids, online.manifest)
    return shards.close(source.parameters)
