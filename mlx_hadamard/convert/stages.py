"""Rotates and quantizes stage after stage, and writes the weights and the config."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import Grid
from . import targets
from .folding import fold_scales
from .job import Job
from .journal import Journal
from .notes import Notes
from .rotation import Group, OnlineRotation, groups_of
from .shards import write_shards
from .solve import note_half_overflow, quantize_group, refuse_overflow, stored
from .source import Source
from .stream import Bookmark, Stage, stream
from .writer import write_config

Manifest = list[dict[str, Any]]
_HIDDEN = "hidden"


def rotate_stage(stage: Stage, paths: list[str], job: Job, manifest: Manifest) -> Iterable[Group]:
    """The stage's layers by input, each with its weights rotated by the time that it is given.

    Those that must transform their input at run time are added to `manifest`.
    """
    refuse_overflow(stage)
    config, recipe, groups = job.source.checkpoint.config, job.recipe, groups_of(stage, paths)
    if recipe.rotation == "online":
        return OnlineRotation(config, recipe, manifest)(stage, groups)
    return fold_scales(stage, groups, config, recipe) if recipe.rotation == "fused" else groups


def _entry(source: Source, stage: str) -> str:
    return f"stage-{source.layout.stages.index(stage)}"


def solve_stages(
    job: Job, windows: np.ndarray, allotted: dict[str, Grid], journal: Journal
) -> None:
    """Put every stage into the journal that is not there yet. `allotted` overrides the grid."""
    source, recipe, team, dtype = job.source, job.recipe, job.team, job.dtype

    def solve(stage: Stage) -> None:
        notes = Notes(silent=True)
        if dtype == mx.float16:
            note_half_overflow(stage, notes)
        grids = targets.grids(stage, recipe.grid, notes, allotted) if recipe.grid else {}
        paths = list(grids) if recipe.grid else targets.matrices(stage, notes)
        manifest: Manifest = []
        for group in rotate_stage(stage, paths, job, manifest):
            if recipe.grid:
                quantize_group(stage, group, grids, dtype, notes, team)
        facts = {
            "grids": {path: asdict(grid) for path, grid in grids.items()},
            "manifest": manifest,
            "remarks": notes.remarks,
        }
        journal.save(
            _entry(source, stage.path), facts, stored(stage.weights, source.precise, dtype)
        )

    finished = {path for path in source.layout.stages if journal.facts(_entry(source, path))}
    if len(finished) < len(source.layout.stages):
        # Each rank has other activations, and only rank 0 has a disk that is sure to be there.
        bookmark = Bookmark(journal, _HIDDEN) if team.size == 1 and source.layout.chained else None
        stream(source, windows, solve, job.progress, team, finished, bookmark)


def write_model(job: Job, journal: Journal, folder: Path) -> None:
    """The shards, their index and the config, from a journal that holds every stage."""
    source, entries = job.source, [_entry(job.source, path) for path in job.source.layout.stages]
    grids: dict[str, Grid] = {}
    manifest: Manifest = []
    for facts in map(journal.own_facts, entries):
        grids |= {path: Grid(**grid) for path, grid in facts["grids"].items()}
        manifest += facts["manifest"]
        job.notes.remarks += facts["remarks"]
    job.notes.summarize()
    index = write_shards(folder, list(map(journal.path, entries)), source.parameters)
    write_config(folder, source.checkpoint.config, job.recipe, job.dtype, grids, manifest, index)
