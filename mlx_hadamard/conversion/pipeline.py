"""A conversion from top to bottom: calibrate, budget, solve, write, refine, verify, publish.

Each output has a job, a workspace and a journal of its own, just as if it were made alone.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ..ranks import ONE_RANK
from .budget.choice import choose_allocations
from .budget.costs import load_or_compute_costs
from .calibrate.corpus import Corpus, load_or_compute_corpus
from .calibrate.gradients import load_or_compute_sensitivity
from .check.fallback import better_rounding, save_rounded
from .check.held_out import HeldOut
from .check.stock import Stock, score_stock
from .check.verify import Metrics, verify
from .heads.writing import write_heads
from .job import Job
from .journal import Journal, SharedJournal
from .notes import Notes
from .preparing import prepare
from .publish.card import write_card, write_heads_card
from .publish.contents import Contents, contents
from .publish.upload import Destination, reserve
from .refine.selection import refine
from .solve.stages import Solving, solve_stages
from .source.reading import check_reading
from .write.inventory import file_names
from .write.model import patch_model, write_model
from .write.side_files import copy_side_files
from .write.tokenizer import check_tokenizer
from .write.workspace import Workspace


@dataclass(frozen=True)
class Place:
    """Where one folder goes."""

    work: Workspace
    upload: Destination | None


@dataclass(frozen=True)
class Places:
    model: Place
    heads: Place | None  # for multi-token prediction

    @property
    def all(self) -> list[Place]:
        """The model comes last, so that it never appears without its heads."""
        return [self.heads, self.model] if self.heads else [self.model]


@dataclass(frozen=True)
class Written:
    metrics: Metrics
    stock: Stock | None
    contents: Contents
    notes: tuple[str, ...]
    files: list[list[str]]  # for each of the output's places


def _solve(outputs: list[tuple[Job, Journal]], corpus: Corpus) -> None:
    """These have one source. What the first measures of it, the others find in the journal."""
    shared, plans = SharedJournal([journal for _, journal in outputs]), []
    for job, journal in outputs:
        sensitivity = load_or_compute_sensitivity(job, corpus.calibration, shared, journal)
        allocated = {}
        if job.target.bpw:
            costs = load_or_compute_costs(job, corpus.calibration, sensitivity, shared)
            allocated = choose_allocations(costs, job)
        plans.append(Solving(job, journal, allocated))
    solve_stages(plans, corpus.calibration, sensitivity)


def _write_folder(job: Job, journal: Journal, work: Workspace) -> Path:
    folder = work.fresh_model_folder()
    write_model(job, journal, folder)
    copy_side_files(folder, job.original)
    check_tokenizer(folder, job.original)
    return folder


def _write(job: Job, journal: Journal, places: Places, corpus: Corpus) -> Written:
    work, held_out = places.model.work, HeldOut(job.original, corpus.held_out)
    folder = _write_folder(job, journal, work)
    if job.refits and (patch := refine(job, folder, corpus, journal)):
        patch_model(job, journal, folder, patch)
    metrics, stock = verify(job, folder, held_out), score_stock(job, held_out)
    if better := better_rounding(job, metrics, stock, held_out):
        parts, (job, rounded) = job.source.components, better
        job = replace(job, source=replace(job.source, components=parts))
        save_rounded(job, rounded, journal := Journal(work.folder / "stock", "job", ONE_RANK))
        metrics = verify(job, folder := _write_folder(job, journal, work), held_out)
    if job.target.size and not 0.98 <= (share := metrics.bytes / job.target.size) <= 1:
        job.notes.add(f"The weight files take {share:.1%} of the size that was asked for.")
    heads = None
    if places.heads:
        beside = places.heads.work.fresh_model_folder()
        heads = write_heads(job, folder, beside, corpus.calibration)
        write_heads_card(beside, job, heads)
    write_card(folder, job, corpus.calibration.size, metrics, stock, found := contents(job, heads))
    files = [file_names(place.work.model) for place in places.all]
    return Written(metrics, stock, found, tuple(job.notes.lines), files)


def run(jobs: list[Job], outputs: list[Places]) -> list[Written]:
    """Every rank measures and solves. Only rank 0 has `outputs`, and writes."""
    works = [[place.work for place in places.all] for places in outputs]
    journals, common = prepare(jobs, works), replace(jobs[0], notes=Notes(silent=not works))
    for place in (place for places in outputs for place in places.all):
        if place.upload:
            reserve(place.upload)  # the last check, since it is the one that leaves a trace
    if works:
        check_reading(common)
    corpus = load_or_compute_corpus(common, SharedJournal(journals))
    by_source = defaultdict(list)
    for job, journal in zip(jobs, journals, strict=True):
        job.notes.lines += common.notes.lines
        by_source[id(job.source)].append((job, journal))
    for same in by_source.values():
        _solve(same, corpus)
    written = [_write(*each, corpus) for each in zip(jobs, journals, outputs, strict=False)]
    for work in itertools.chain(*works):
        work.publish()
    return written
