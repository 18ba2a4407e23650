"""Takes the text through the backward pass, a part at a time, and sums up in the journal."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ... import kernels
from ...errors import first_line
from ...ranks import ONE_RANK
from ..forecast.resources import recycling_activations
from ..job import Job
from ..journal import Journal
from ..notes import Notes
from .backward import backward_pass, windows_of_a_pass
from .sensitivity import Sensitivity
from .taps import Taps

_ENTRY, _STAGE = "sensitivity", "Measuring sensitivity"


def _entry(job: Job, stage: str) -> str:
    return f"{_ENTRY}-{job.source.layout.stages.index(stage)}"


def _measured_tokens(job: Job, journal: Journal, stage: str) -> int:
    return (journal.read(_entry(job, stage)) or {"tokens": 0})["tokens"]


def _measure(job: Job, windows: np.ndarray, journal: Journal, own: Journal) -> None:
    layout, step = job.source.layout, windows_of_a_pass(windows.shape[1])
    uniform = np.random.default_rng(job.calibration.seed).random(windows.shape, np.float32)
    done = min(_measured_tokens(job, journal, stage) for stage in layout.stages)
    starts = range(-(-done // windows.shape[1]), len(windows), step)

    def keep(before: int, stage: str, found: Sensitivity) -> None:
        if _measured_tokens(job, journal, stage) == before:  # or an interrupted run has added it
            earlier = Sensitivity.load(journal, _entry(job, stage), ONE_RANK)
            (earlier.followed_by(found) if before else found).save(journal, _entry(job, stage))

    def progress(part: int, done: int, total: int) -> None:
        job.progress(_STAGE, part * total + done, len(starts) * total)

    for part, start in enumerate(starts):
        span, keeping = slice(start, start + step), partial(keep, windows[:start].size)
        taps = Taps(layout, uniform[span], job.feeds_rows, keeping)
        with recycling_activations():
            backward_pass(job.source, windows[span], taps, own, partial(progress, part))


def _measure_if_possible(
    job: Job, windows: np.ndarray, journal: Journal, own: Journal, notes: Notes
) -> bool:
    try:
        _measure(job, windows, journal, own)
    except (ValueError, RuntimeError) as error:
        if not kernels.lacks_gradient(error):
            raise
        notes.add(
            f"All layers, rows and tokens count alike: the model has no gradient. "
            f"({first_line(error)})"
        )
        return False
    return True


def load_or_compute_sensitivity(
    job: Job, windows: np.ndarray, journal: Journal, own: Journal
) -> Callable[[str], Sensitivity]:
    """Rank 0 measures what no earlier run has. All ranks must then ask for a stage together.

    `journal` may be that of several outputs. The activations wait in the job's `own`.
    """
    notes, windows = Notes(silent=True), windows[: job.differentiated_windows]
    possible = len(windows) > 0
    if possible and job.ranks.rank == 0:
        possible = _measure_if_possible(job, windows, journal, own, notes)
    possible, lines = job.ranks.from_first([possible, notes.lines])
    for line in lines:
        job.notes.add(line)
    if not possible:
        return lambda _: Sensitivity()
    return lambda stage: Sensitivity.load(journal, _entry(job, stage), job.ranks)
