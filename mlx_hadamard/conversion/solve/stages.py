"""Rotates and quantizes stage after stage, into the journal."""

from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...models.layers import LINEARS
from ..calibrate.layerwise import Bookmark, Stage, visit_stages
from ..calibrate.sensitivity import Sensitivity
from ..components.images import load_or_compute_images
from ..job import Job
from ..journal import Journal, SharedJournal
from ..notes import Notes
from ..rotation.stage import rotate_stage
from ..source.opening import Source
from ..source.overflow import check_source, overflow
from .groups import quantize_group, stored
from .plan import Allocation, matrices, plan_stage
from .unrounded import save_unrounded

_HIDDEN_ENTRY = "hidden"


class Solving(NamedTuple):
    """One output, with all that has been measured and chosen for it."""

    job: Job
    journal: Journal
    allocated: dict[str, Allocation]  # it overrides the target's scheme


def stage_entry(source: Source, stage: str) -> str:
    return f"stage-{source.layout.stages.index(stage)}"


def _solve(stage: Stage, output: Solving) -> None:
    job, journal, allocated = output
    notes, records = Notes(silent=True), []
    for group_paths, statistics in stage.inputs.items():
        if job.dtype == mx.float16 and statistics.overflows_half:
            raise overflow(group_paths[0])
    plan = plan_stage(stage, job, allocated, notes)
    paths = list(plan.schemes) if job.target.scheme else matrices(stage, notes)
    refitted = job.refits and job.source.layout.chained and stage.path
    for rotated in rotate_stage(stage, paths, job):
        stage, group = stage.with_tensors(rotated.tensors), rotated.group
        records += rotated.records
        plan = plan.with_rows(rotated.rows)
        for path in group.paths if refitted and group.statistics else ():
            if isinstance(stage.modules[path], LINEARS):
                weight = stage.weights[f"{path}.weight"]
                save_unrounded(journal, path, weight, plan.infos[path], group.transform)
        if job.target.scheme:
            stage = stage.with_tensors(quantize_group(stage, group, plan, job, notes))
    for record in records:
        if rows := plan.hot.get(record["path"]):
            record["hot"] = {"rows": rows, "group_size": plan.schemes[record["path"]].group_size}
    metadata = {
        "schemes": {path: asdict(scheme) for path, scheme in plan.schemes.items()},
        "inputs": {path: asdict(scheme) for path, scheme in plan.inputs.items()},
        "manifest": records,
        "remarks": notes.remarks,
    }
    tensors = stored(stage.weights, job.source.precise, job.dtype)
    journal.save(stage_entry(job.source, stage.path), metadata, tensors)


def _bookmark(job: Job, journal: Journal, finished: set[str]) -> Bookmark | None:
    layout, passed = job.source.layout, journal.read(_HIDDEN_ENTRY)
    # From saved activations, the layers before them would be solved without seeing any input.
    if passed and not finished.issuperset(layout.stages[: layout.stages.index(passed) + 1]):
        journal.forget(_HIDDEN_ENTRY)
    # Each rank has other activations, and only rank 0 has a disk that is sure to be there.
    return Bookmark(journal, _HIDDEN_ENTRY) if job.ranks.size == 1 and layout.chained else None


def solve_stages(
    outputs: list[Solving], windows: np.ndarray, sensitivity: Callable[[str], Sensitivity]
) -> None:
    """Put every stage into each journal that lacks it. The text runs through their source once."""
    job, journals = outputs[0].job, [output.journal for output in outputs]
    source, stages = job.source, job.source.layout.stages
    waiting = {
        path: [each for each in outputs if not each.journal.broadcast(stage_entry(source, path))]
        for path in stages
    }
    for output in outputs:  # each gets its note about them
        openings = load_or_compute_images(output.job, windows.shape, SharedJournal(journals))
    finished = {path for path in stages if not waiting[path]}
    if len(finished) == len(stages):
        return
    check_source(job, windows[0])

    def visit(stage: Stage) -> None:
        for output in waiting[stage.path]:
            _solve(stage, output)

    visit_stages(
        source,
        windows,
        visit,
        progress=job.progress,
        ranks=job.ranks,
        finished=finished,
        bookmark=_bookmark(job, journals[0], finished),
        with_samples=bool(job.target.act_bits),
        openings=openings,
        sensitivity=sensitivity,
    )
