"""Finds what an earlier run finished, and refuses at once what could not succeed."""

from pathlib import Path

from .budget.choice import check_budget
from .calibrate.corpus import CORPUS_ENTRY
from .calibrate.sampling import check_sampler
from .job import Job
from .journal import Journal, fingerprint
from .resources import check_resources
from .source.opening import refuse_non_finite
from .write.workspace import Workspace


def prepare(job: Job, work: Workspace | None) -> Journal:
    text, bpw = job.calibration.text, job.target.bpw
    files = list(job.original.checkpoint.folder.iterdir())
    if work:
        work.check(files)
    folder, inputs = work.journal if work else None, [*files, Path(text or "").expanduser()]
    journal = Journal(folder, fingerprint((job.calibration, job.target), inputs), job.ranks)
    check_resources(job, folder, journal.size())
    if text is None or bpw:
        cure = "Give --calibration FILE" + ", and --bits instead of --bpw" * bool(bpw)
        check_sampler(job.original, cure)
    if bpw:
        check_budget(job)
    if journal.broadcast(CORPUS_ENTRY) is None:  # otherwise the earlier run has looked
        refuse_non_finite(job.original)
    return journal
