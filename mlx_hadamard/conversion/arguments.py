"""What a user has asked for, and the job for each output that this is on a given model."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx

from ..checkpoint.loading import PathLike
from ..models.layers import EMBEDDINGS
from ..progress import Progress, silent
from ..ranks import ONE_RANK, Ranks
from .calibrate.corpus import with_enough_text
from .forecast.running import room_for_weights
from .forecast.size_plan import extra_bytes, language_file_bytes, size_plan
from .job import Job
from .notes import Notes
from .recipe import Calibration, Target
from .rotation.fusing import fuse_residual
from .source.for_stock import for_stock
from .source.opening import Source, open_source

_HEAD = "lm_head"


@dataclass(frozen=True, kw_only=True)
class Arguments:
    model: PathLike
    revision: str | None
    trusted: bool
    text_only: bool
    calibration: Calibration
    save_calibration: Path | None
    targets: list[Target]
    folders: list[Path]  # one for each target
    overwrite: bool

    @property
    def inputs(self) -> list[PathLike]:
        """Those of them that are paths must survive."""
        given = self.model, self.calibration.text, self.calibration.images, "."
        return [path for path in given if path is not None and not isinstance(path, tuple)]


def _with_head_named(job: Job) -> Job:
    """In `--layer-bits`, lm_head stands for the head, whatever the architecture calls it."""
    head, rules = job.original.layout.head, job.target.layer_bits
    if head is None or _HEAD in head.split(".") or _HEAD not in dict(rules):
        return job
    job.notes.add(f"This model's head is {head}, so that gets the bits given for {_HEAD}.")
    rules = tuple((head if pattern == _HEAD else pattern, bits) for pattern, bits in rules)
    return replace(job, target=replace(job.target, layer_bits=rules))


def _fused(job: Job) -> Source:
    source, target, head = job.source, job.target, job.original.layout.head
    if head and target.pinned(head) and not source.mxfp4_experts:
        # Fusing moves a tied embedding, by a share of the error that its own rounding will have.
        tied = isinstance(dict(source.checkpoint.plain_model().named_modules())[head], EMBEDDINGS)
        target = replace(target, scheme=target.pinned(head)) if tied else target
    return fuse_residual(source, target, job.notes)


def _alike(first: Source, second: Source) -> bool:
    a, b = first.residual_rotation, second.residual_rotation
    return a is b if a is None or b is None else bool(mx.array_equal(a, b))


def _within_memory(job: Job) -> Job:
    """More than 8 bits would gain nothing."""
    target, room = job.target, room_for_weights(job)
    assert target.scheme is not None
    widest = replace(job, target=replace(target, scheme=replace(target.scheme, bits=8), bpw=None))
    if target.allows(8) and language_file_bytes(widest, size_plan(widest)) <= room:
        return widest
    return replace(
        job, target=replace(target, bpw=min(8 * max(room, 1) / job.source.parameters, 32))
    )


def fitted(job: Job, others: Iterable[Job] = ()) -> Job:
    """`job` with its target's source and budget. If one of the `others` has an equal source, it
    gets that very one, which says that they can share their measurements."""
    job = _with_head_named(job)
    if not job.target.has_model_file:
        keep_basis = not job.target.plan.in_weights
        job = replace(job, source=for_stock(job.original, job.dtype, job.notes, keep_basis))
    source = _fused(job) if job.target.plan.in_weights else job.source
    job = replace(job, source=next((x.source for x in others if _alike(x.source, source)), source))
    if size := job.target.size:
        bpw = 8 * max(size - extra_bytes(job), 1) / job.source.parameters
        job = replace(job, target=replace(job.target, bpw=min(bpw, 32)))
    return _within_memory(job) if job.target.use.memory else job


def open_jobs(
    request: Arguments, notes: Notes, ranks: Ranks = ONE_RANK, progress: Progress = silent
) -> list[Job]:
    original = open_source(
        request.model,
        notes,
        revision=request.revision,
        trusted=request.trusted,
        text_only=request.text_only,
    )
    notes.of_source = list(notes.lines)
    jobs: list[Job] = []
    for target in request.targets:
        asked = Job(
            original=original,
            source=original,
            calibration=with_enough_text(request.calibration, original),
            target=target,
            notes=copy.deepcopy(notes),
            ranks=ranks,
            progress=progress,
            save_calibration=request.save_calibration,
            overwrite=request.overwrite,
        )
        jobs.append(fitted(asked, jobs))
    return jobs
