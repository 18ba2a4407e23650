"""Calibration text: what the model samples itself, or what the user gives."""

from pathlib import Path

import numpy as np

from ..errors import InputError
from ..evaluate.documents import WIKITEXT2, read_dataset, read_file
from ..evaluate.windows import bos_prefix, cut, tokenize
from ..models.config import context_limit
from ..models.loading import PathLike
from .job import Job
from .notes import Notes
from .recipe import EFFORTS
from .sampling import sample
from .source import Source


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


def calibrate(job: Job, text: PathLike | None, notes: Notes) -> list[list[list[int]]]:
    """The windows to calibrate on, and those that are held out to measure the result."""
    source, recipe = job.original, job.recipe
    effort, wanted = EFFORTS[recipe.effort], recipe.calibration_tokens
    length = min(effort.window, wanted, context_limit(source.checkpoint.config) or effort.window)
    count = -(-wanted // length) + effort.held_out
    if text is None:
        windows = sample(source, count, length, recipe.seed, job.team, job.progress)
    else:
        windows = _read(source, text, count, length, recipe.seed)
    held = effort.held_out if len(windows) == count else min(effort.held_out, -(-len(windows) // 8))
    if windows[held:].size < wanted:
        notes.add(f"The text gives only {windows[held:].size} of {wanted} calibration tokens.")
    return [windows[held:].tolist(), windows[:held].tolist()]
