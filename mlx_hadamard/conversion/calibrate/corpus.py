"""Calibration text: what the model samples itself, or what the user gives."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ... import kernels
from ...errors import InputError
from ...text.chat import template_problem
from ...text.datasets import WIKITEXT2
from ...text.documents import Text, read_dataset, read_documents, text_name
from ...text.windows import bos_prefix, cut, tokenize
from ..job import Job
from ..journal import Journal
from ..notes import Notes
from ..recipe import EFFORTS, Calibration
from ..source.opening import Source
from . import saved
from .sampling import sample

CORPUS_ENTRY = "text"
# Windows are drawn from the start of a text: this many tokens, which all of WikiText-2 fits in, or
# so many times those that are asked for, which the three rounds of the best effort do.
_POOL_TOKENS, _POOL_TIMES = 1 << 22, 8
_GPU_TOKENS = 1 << 17
_PICKS_PER_COLUMN = 2  # tokens that an average expert should get


class Corpus(NamedTuple):
    """Windows of tokens."""

    calibration: np.ndarray
    held_out: np.ndarray  # for the KL that is reported
    training: np.ndarray  # for distillation
    validation: np.ndarray  # decides which refinements stay
    refitting: np.ndarray  # the calibration windows, and at best effort as many again


def with_enough_text(calibration: Calibration, source: Source) -> Calibration:
    """A GPU takes more, and so does a model whose experts would get little, as memory allows."""
    usual, layout = EFFORTS[calibration.effort].tokens, source.layout
    if calibration.asked or calibration.tokens != EFFORTS["default"].tokens:
        return calibration
    tokens = usual if kernels.on_cpu() else _GPU_TOKENS
    stacks = [(layout.shapes[path], n) for path, n in layout.experts_per_token.items()]
    wanted = max((_PICKS_PER_COLUMN * x[-1] * x[0] / n for x, n in stacks), default=0)
    tokens *= 4 if wanted > 2 * tokens else 2 if wanted > tokens else 1
    # A layer's input and output are held, four of them in refitting, and all that experts read.
    inputs = {group[0] for group in layout.groups} & layout.experts_per_token.keys()
    routed = sum(layout.shapes[path][-1] * layout.experts_per_token[path] for path in inputs)
    layers = len({layout.stage_of(path) for path in inputs}) or 1
    values = max(
        (8 if calibration.refines else 2) * layout.width, 2 * layout.width + routed // layers
    )
    room = min(kernels.usable_memory(), kernels.memory_limit()) // 6
    while tokens > usual and tokens * values * kernels.compute_dtype(source.dtype).size > room:
        tokens //= 2
    return replace(calibration, tokens=max(tokens, usual))


def is_dataset(text: Text) -> bool:
    name = "" if isinstance(text, tuple) else str(text)
    on_hub = name == WIKITEXT2 or (name.count("/") == 1 and not Path(name).parent.exists())
    return on_hub and not Path(name).expanduser().exists()


def _sampled(job: Job, notes: Notes) -> np.ndarray:
    source, calibration = job.original, job.calibration
    if problem := template_problem(source.tokenizer):
        notes.add(
            "The chat template refuses a plain message, so the calibration text is sampled "
            f"without it. ({problem})"
        )
    shape = calibration.windows(job.window), job.window
    seeds = range(calibration.seed, calibration.seed + calibration.rounds)
    draw = partial(sample, ranks=job.ranks, progress=job.progress, steering=job.guides_solver)
    return np.concatenate([draw(source, shape, seed=seed) for seed in seeds])


def _pool(job: Job, chunks: Iterable[str]) -> np.ndarray:
    size = max(_POOL_TOKENS, _POOL_TIMES * job.calibration.tokens)
    return tokenize(chunks, job.original.tokenizer, size)[:size]


def _read(job: Job, text: Text, notes: Notes) -> tuple[np.ndarray, int | None]:
    """Windows, and if the file says so, how many of the first are held out."""
    tokenizer = job.original.tokenizer
    if is_dataset(text):
        chunks = read_dataset(str(text), tokenizer, training=True)
    elif isinstance(text, tuple) or not saved.is_saved(Path(text).expanduser()):
        chunks = read_documents(text, tokenizer)
    else:
        documents, windows, held = saved.read(Path(text).expanduser(), job.original)
        if windows is not None:
            return windows[:, : job.window], held
        notes.add(
            f"{text_name(text)} was edited, or saved with another tokenizer. So its text is "
            "tokenized anew, and its tokens are not used."
        )
        chunks = read_documents(tuple(documents), tokenizer)
    tokens = _pool(job, chunks)
    if len(tokens) < 4:
        name = text_name(text)
        raise InputError(f"{name} is too short to calibrate on: it has {len(tokens)} tokens.")
    windows = cut(tokens, min(job.window, len(tokens) // 2), bos_prefix(tokenizer))
    return np.random.default_rng(job.calibration.seed).permutation(windows), None


def check_text(job: Job) -> None:
    """For a dry run: raises what reading the user's text would, and downloads nothing."""
    if (text := job.calibration.text) is not None and not is_dataset(text):
        _read(job, text, Notes(silent=True))


def _draw(job: Job, notes: Notes) -> tuple[list[list[int]], int, int]:
    """All the windows, the number in the first round, and how many of those are held out.

    The first round is the same at default and at best effort.
    """
    calibration, usual = job.calibration, EFFORTS[job.calibration.effort].held_out
    text, wanted = calibration.text, calibration.asked or EFFORTS[calibration.effort].tokens
    drawn, held = (_sampled(job, notes), None) if text is None else _read(job, text, notes)
    count = calibration.windows(job.window if held is None else drawn.shape[1])
    if held is None:
        held = usual if len(drawn) >= count else min(usual, -(-len(drawn) // 8))
    held = min(held, count - 1)
    if (size := drawn[held:count].size) < (wanted := min(wanted, calibration.tokens)):
        notes.add(f"The text gives only {size} of {wanted} calibration tokens.")
    return drawn[: calibration.rounds * count].tolist(), count, held


def load_or_compute_corpus(job: Job, journal: Journal) -> Corpus:
    """The text that an earlier run drew, or else a new one."""
    drawn, count, held = journal.once(CORPUS_ENTRY, job.notes, partial(_draw, job))
    if job.save_calibration and job.ranks.rank == 0:
        saved.save(job.save_calibration, drawn, held, job.original, job.overwrite)
    windows, more, last = np.split(np.array(drawn, np.int32), [count, 2 * count])
    # A short text has no more windows. Then training reuses some, and those held out also validate.
    validation, training = np.split(more, [EFFORTS[job.calibration.effort].held_out])
    return Corpus(
        calibration=windows[held:],
        held_out=windows[:held],
        training=np.concatenate([training, windows[held:]])[: len(windows) - held],
        validation=validation if len(more) else windows[:held],
        refitting=np.concatenate([windows[held:], last]),
    )
