"""Rotates and quantizes stage after stage, and writes the weights and the config."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from ..kernels import Grid
from ..models.building import Weights
from . import targets
from .folding import fold_scales
from .job import Job
from .journal import Journal
from .notes import Notes
from .refit import dense_entry
from .rotation import Group, OnlineRotation, groups_of
from .shards import write_shards
from .solve import note_half_overflow, quantize_group, refuse_overflow, stored
from .source import Source
from .stream import Bookmark, Stage, stream
from .targets import Allotment
from .writer import write_config

Manifest = list[dict[str, Any]]
_HIDDEN, _PATCH = "hidden", "patch"
_SIMULATED = (
    "Low-bit activations are simulated in floating point, and give no speed. The exceptions are "
    "decoding 4-bit affine weights on an x86 CPU, and nvfp4 or mxfp8 on a Blackwell GPU."
)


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
    job: Job, windows: np.ndarray, allotted: dict[str, Allotment], journal: Journal
) -> None:
    """Put every stage into the journal that is not there yet. `allotted` overrides the grid."""
    source, recipe, team, dtype = job.source, job.recipe, job.team, job.dtype

    def solve(stage: Stage) -> None:
        notes = Notes(silent=True)
        if dtype == mx.float16:
            note_half_overflow(stage, notes)
        plan = targets.plan(stage, recipe, allotted, notes)
        paths = list(plan.grids) if recipe.grid else targets.matrices(stage, notes)
        manifest: Manifest = []
        for group in rotate_stage(stage, paths, job, manifest):
            if recipe.refines and (last := targets.last_layer(source, stage.path)) in group.paths:
                dense = stage.weights[f"{last}.weight"].astype(mx.float32)
                journal.save(dense_entry(str(last)), True, {"weight": dense})
            if recipe.grid:
                quantize_group(stage, group, plan, job, notes)
        for record in manifest:
            if rows := plan.hot.get(record["path"]):
                record["hot"] = {"rows": rows, "group_size": plan.grids[record["path"]].group_size}
        facts = {
            "grids": {path: asdict(grid) for path, grid in plan.grids.items()},
            "inputs": {path: asdict(grid) for path, grid in plan.inputs.items()},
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
        stream(
            source, windows, solve, job.progress, team, finished, bookmark, bool(recipe.act_bits)
        )


def patch_model(job: Job, journal: Journal, folder: Path, patch: Weights) -> None:
    """Write the shards again, with other values for some tensors."""
    journal.save(_PATCH, True, patch)
    parts = [journal.path(_entry(job.source, path)) for path in job.source.layout.stages]
    write_shards(folder, parts, job.source.parameters, journal.path(_PATCH))


def write_model(job: Job, journal: Journal, folder: Path) -> None:
    """The shards, their index and the config, from a journal that holds every stage."""
    source, entries = job.source, [_entry(job.source, path) for path in job.source.layout.stages]
    grids: dict[str, Grid] = {}
    inputs: dict[str, Grid] = {}
    manifest: Manifest = []
    for facts in map(journal.own_facts, entries):
        grids |= {path: Grid(**grid) for path, grid in facts["grids"].items()}
        inputs |= {path: Grid(**grid) for path, grid in facts["inputs"].items()}
        manifest += facts["manifest"]
        job.notes.remarks += facts["remarks"]
    job.notes.summarize()
    if inputs:
        job.notes.add(_SIMULATED)
    index = write_shards(folder, list(map(journal.path, entries)), source.parameters)
    write_config(folder, job, grids, inputs, manifest, index)
