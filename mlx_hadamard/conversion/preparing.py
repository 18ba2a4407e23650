"""Finds what an earlier run finished, and refuses at once what could not succeed."""

from pathlib import Path

from ..checkpoint.files import side_files, weight_files
from ..text.documents import text_files
from .budget.choice import check_budget
from .calibrate.corpus import CORPUS_ENTRY
from .calibrate.sampling import check_sampler
from .job import Job
from .journal import Journal, fingerprint
from .resources import check_resources
from .solve.stages import HIDDEN_ENTRY, stage_entry
from .solve.unrounded import unrounded_entry
from .source.opening import refuse_non_finite
from .write.workspace import Workspace


def _inputs(job: Job) -> list[Path]:
    """The files that decide the result. Others may come and go, as Finder's .DS_Store does."""
    folder, text = job.original.checkpoint.folder, job.calibration.text
    files = [folder / "config.json", *weight_files(folder), *side_files(folder)]
    if job.original.checkpoint.trust_remote_code:
        files += folder.glob("[!.]*.py")
    return files + (text_files(Path(text).expanduser()) if text else [])


def _forget_dependents(job: Job, journal: Journal) -> None:
    """Where an entry was lost, drop those that would keep its step from being done again."""
    source, passed = job.source, journal.read(HIDDEN_ENTRY)
    stages = source.layout.stages
    for path in source.layout.shapes:
        if unrounded_entry(path) in journal.damaged:
            journal.forget(stage_entry(source, source.layout.stage_of(path)))
    # From saved activations, the layers before them would be solved without seeing any input.
    skipped = stages[: stages.index(passed) + 1] if passed else []
    if any(journal.read(stage_entry(source, stage)) is None for stage in skipped):
        journal.forget(HIDDEN_ENTRY)


def prepare(job: Job, work: Workspace | None) -> Journal:
    text, bpw = job.calibration.text, job.target.bpw
    if work:
        work.check(job.original.checkpoint.folder.iterdir())
    folder = work.journal if work else None
    journal = Journal(folder, fingerprint((job.calibration, job.target), _inputs(job)), job.ranks)
    _forget_dependents(job, journal)
    check_resources(job, folder, journal.size())
    if text is None or job.takes_gradients:
        cure = "Give --calibration FILE" + f", and {job.without_gradients}" * job.takes_gradients
        check_sampler(job.original, cure)
    if bpw:
        check_budget(job)
    if journal.broadcast(CORPUS_ENTRY) is None:  # otherwise the earlier run has looked
        refuse_non_finite(job.original)
    return journal
