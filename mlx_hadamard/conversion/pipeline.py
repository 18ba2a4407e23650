"""A conversion from top to bottom: calibrate, budget, solve, write, refine, verify, publish."""

from dataclasses import dataclass

from .budget.choice import choose_allotments
from .budget.costs import recall_costs
from .calibrate.corpus import recall_corpus
from .calibrate.sensitivity import recall_sensitivity
from .job import Job
from .preparing import prepare
from .reading import check_reading
from .refine.selection import refine
from .solve.stages import solve_stages
from .write.card import write_card
from .write.model import patch_model, write_model
from .write.side_files import copy_side_files
from .write.tokenizer import check_tokenizer
from .write.verify import Verdict, verify
from .write.workspace import Workspace


@dataclass(frozen=True)
class Published:
    verdict: Verdict
    files: list[str]


def run(job: Job, work: Workspace | None) -> Published | None:
    """Every rank measures and solves. Only rank 0 has a workspace, and writes."""
    journal = prepare(job, work)
    if work is not None:
        check_reading(job)
    corpus = recall_corpus(job, journal)
    sensitivity, allotted = recall_sensitivity(job, corpus.calibration, journal), {}
    if job.target.bpw:
        costs = recall_costs(job, corpus.calibration, sensitivity, journal)
        allotted = choose_allotments(costs, job)
    solve_stages(job, corpus.calibration, journal, sensitivity=sensitivity, allotted=allotted)
    if work is None:
        return None

    folder = work.fresh_model_folder()
    write_model(job, journal, folder)
    copy_side_files(folder, job.original)
    check_tokenizer(folder, job.original, job.notes)
    if job.calibration.refines and (patch := refine(job, folder, corpus, journal)):
        patch_model(job, journal, folder, patch)

    verdict = verify(job, folder, corpus.held_out)
    write_card(folder, job, corpus.calibration.size, verdict)
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    work.publish(folder)
    return Published(verdict, files)
