"""A conversion from top to bottom: calibrate, budget, solve, write, refine, verify, publish.

Each output has a job, a workspace and a journal of its own, just as if it were made alone.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from .budget.choice import choose_allocations
from .budget.costs import load_or_compute_costs
from .calibrate.corpus import Corpus, load_or_compute_corpus
from .calibrate.sensitivity import load_or_compute_sensitivity
from .check.held_out import HeldOut
from .check.stock import score_stock
from .check.verify import Metrics, verify
from .job import Job
from .journal import Journal, SharedJournal
from .notes import Notes
from .preparing import prepare
from .publish.card import write_card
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
class Written:
    folder: Path
    metrics: Metrics
    files: list[str]


def _solve(outputs: list[tuple[Job, Journal]], corpus: Corpus) -> None:
    """These have one source. What the first measures of it, the others find in the journal."""
    shared, plans = SharedJournal([journal for _, journal in outputs]), []
    for job, journal in outputs:
        sensitivity, allocated = (
            load_or_compute_sensitivity(job, corpus.calibration, shared, journal),
            {},
        )
        if job.target.bpw:
            costs = load_or_compute_costs(job, corpus.calibration, sensitivity, shared)
            allocated = choose_allocations(costs, job)
        plans.append(Solving(job, journal, sensitivity, allocated))
    solve_stages(plans, corpus.calibration)


def _write(job: Job, journal: Journal, work: Workspace, corpus: Corpus) -> Written:
    folder = work.fresh_model_folder()
    write_model(job, journal, folder)
    copy_side_files(folder, job.original)
    check_tokenizer(folder, job.original)
    if job.refits and (patch := refine(job, folder, corpus, journal)):
        patch_model(job, journal, folder, patch)
    held_out = HeldOut(job.original, corpus.held_out)
    metrics = verify(job, folder, held_out)
    write_card(folder, job, corpus.calibration.size, metrics, score_stock(job, held_out))
    return Written(folder, metrics, file_names(folder))


def run(jobs: list[Job], works: list[Workspace], uploads: list[Destination]) -> list[Written]:
    """Every rank measures and solves. Only rank 0 has workspaces and uploads, and writes."""
    journals, common = prepare(jobs, works), replace(jobs[0], notes=Notes(silent=not works))
    for destination in uploads:  # the last check, since it is the one that leaves a trace
        reserve(destination)
    if works:
        check_reading(common)
    corpus = load_or_compute_corpus(common, SharedJournal(journals))
    by_source = defaultdict(list)
    for job, journal in zip(jobs, journals, strict=True):
        job.notes.lines += common.notes.lines
        by_source[id(job.source)].append((job, journal))
    for outputs in by_source.values():
        _solve(outputs, corpus)
    written = [_write(*output, corpus) for output in zip(jobs, journals, works, strict=False)]
    for work, model in zip(works, written, strict=True):
        work.publish(model.folder)
    return written
