"""Calibration text: what the model samples itself, or what the user gives."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...checkpoint.loading import PathLike
from ...errors import InputError
from ...models.settings import context_limit
from ...text.chat import template_problem
from ...text.documents import WIKITEXT2, read_dataset, read_file
from ...text.windows import bos_prefix, cut, tokenize
from ..job import Job
from ..journal import Journal
from ..notes import Notes
from ..recipe import EFFORTS
from ..source.opening import Source
from .sampling import sample

CORPUS_ENTRY = "text"


class Corpus(NamedTuple):
    """Windows of tokens."""

    calibration: np.ndarray
    held_out: np.ndarray  # for the KL that is reported
    training: np.ndarray  # for distillation
    validation: np.ndarray  # decides which refinements stay
    refitting: np.ndarray  # the calibration windows, and as many again


def _read(source: Source, text: PathLike, count: int, length: int, seed: int) -> np.ndarray:
    name, tokenizer = str(text), source.tokenizer
    on_hub = name == WIKITEXT2 or (name.count("/") == 1 and not Path(name).parent.exists())
    if on_hub and not Path(name).expanduser().exists():
        documents = read_dataset(name, "train", tokenizer)
    else:
        documents = read_file(text, tokenizer)
    tokens = tokenize(documents, tokenizer)
    if len(tokens) < 4:
        raise InputError(f"{name} is too short to calibrate on: it has {len(tokens)} tokens.")
    windows = cut(tokens, min(length, len(tokens) // 2), bos_prefix(tokenizer))
    return np.random.default_rng(seed).permutation(windows)[:count]


def _draw(job: Job, notes: Notes) -> list[list[list[int]]]:
    """The fields of `Corpus`. The first two are the same at default and at best effort."""
    source, calibration, text = job.original, job.calibration, job.calibration.text
    effort, wanted = EFFORTS[calibration.effort], calibration.tokens
    length = min(effort.window, wanted, context_limit(source.checkpoint.config) or effort.window)
    count, rounds = -(-wanted // length) + effort.held_out, 3 if calibration.refines else 1
    if text is None:
        if problem := template_problem(source.tokenizer):
            notes.add(
                "The chat template refuses a plain message, so the calibration text is sampled "
                f"without it. ({problem})"
            )
        seeds = range(calibration.seed, calibration.seed + rounds)
        drawn = np.concatenate(
            [
                sample(source, (count, length), seed=n, ranks=job.ranks, progress=job.progress)
                for n in seeds
            ]
        )
    else:
        drawn = _read(source, text, rounds * count, length, calibration.seed)
    windows, more, last = np.split(drawn, [count, 2 * count])
    held = effort.held_out if len(windows) == count else min(effort.held_out, -(-len(windows) // 8))
    if windows[held:].size < wanted:
        notes.add(f"The text gives only {windows[held:].size} of {wanted} calibration tokens.")
    # A short text has no more windows. Then training reuses some, and those held out also validate.
    validation, training = more[: effort.held_out], more[effort.held_out :]
    training = np.concatenate([training, windows[held:]])[: len(windows) - held]
    validation = validation if len(more) else windows[:held]
    refitting = np.concatenate([windows[held:], last]) if calibration.refines else last
    parts = windows[held:], windows[:held], training, validation, refitting
    return [part.tolist() for part in parts]


def recall_corpus(job: Job, journal: Journal) -> Corpus:
    """The text that an earlier run drew, or else a new one."""
    parts = journal.once(CORPUS_ENTRY, job.notes, partial(_draw, job))
    return Corpus(*(np.array(part, np.int32) for part in parts))
