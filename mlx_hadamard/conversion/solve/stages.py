"""Rotates and quantizes stage after stage, into the journal."""

from dataclasses import asdict
from functools import partial

import mlx.core as mx
import numpy as np

from ...models.layers import LINEARS
from ..calibrate.layerwise import Bookmark, Stage, visit_stages
from ..calibrate.sensitivity import Sensitivity
from ..job import Job
from ..journal import Journal
from ..notes import Notes
from ..rotation.stage import rotate_stage
from ..source.opening import Source
from .groups import note_half_overflow, quantize_group, stored
from .plan import Allotment, matrices, plan_stage
from .unrounded import save_unrounded

HIDDEN_ENTRY = "hidden"


def stage_entry(source: Source, stage: str) -> str:
    return f"stage-{source.layout.stages.index(stage)}"


def _solve(
    stage: Stage,
    *,
    job: Job,
    sensitivity: Sensitivity,
    allotted: dict[str, Allotment],
    journal: Journal,
) -> None:
    notes, records = Notes(silent=True), []
    if job.dtype == mx.float16:
        note_half_overflow(stage, notes)
    plan = plan_stage(stage, job, sensitivity, allotted, notes)
    paths = list(plan.schemes) if job.target.scheme else matrices(stage, notes)
    refitted = job.calibration.refines and job.source.layout.chained and stage.path
    for rotated in rotate_stage(stage, paths, job):
        stage, group = stage.with_tensors(rotated.tensors), rotated.group
        records += rotated.records
        for path in group.paths if refitted and group.statistics else ():
            if isinstance(stage.modules[path], LINEARS):
                save_unrounded(journal, path, stage.weights[f"{path}.weight"], plan.uses[path])
        if job.target.scheme:
            stage = stage.with_tensors(quantize_group(stage, group, plan, job, notes))
    for record in records:
        if rows := plan.hot.get(record["path"]):
            record["hot"] = {"rows": rows, "group_size": plan.schemes[record["path"]].group_size}
    facts = {
        "schemes": {path: asdict(scheme) for path, scheme in plan.schemes.items()},
        "inputs": {path: asdict(scheme) for path, scheme in plan.inputs.items()},
        "manifest": records,
        "remarks": notes.remarks,
    }
    tensors = stored(stage.weights, job.source.precise, job.dtype)
    journal.save(stage_entry(job.source, stage.path), facts, tensors)


def solve_stages(
    job: Job,
    windows: np.ndarray,
    journal: Journal,
    *,
    sensitivity: Sensitivity,
    allotted: dict[str, Allotment],
) -> None:
    """Put every stage into the journal that is not there yet. `allotted` overrides the scheme."""
    source, layout = job.source, job.source.layout
    finished = {path for path in layout.stages if journal.broadcast(stage_entry(source, path))}
    if len(finished) == len(layout.stages):
        return
    # Each rank has other activations, and only rank 0 has a disk that is sure to be there.
    bookmark = Bookmark(journal, HIDDEN_ENTRY) if job.ranks.size == 1 and layout.chained else None
    visit_stages(
        source,
        windows,
        partial(_solve, job=job, sensitivity=sensitivity, allotted=allotted, journal=journal),
        progress=job.progress,
        ranks=job.ranks,
        finished=finished,
        bookmark=bookmark,
        with_samples=bool(job.target.act_bits),
    )
