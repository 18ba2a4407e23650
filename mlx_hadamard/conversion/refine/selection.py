"""Steps that follow the solver, each kept only if it helps on unseen text."""

import math
from collections.abc import Iterable
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ... import kernels
from ...checkpoint.building import Weights
from ...checkpoint.files import read_weights
from ...checkpoint.loading import Checkpoint
from ...checkpoint.streaming import Streamed
from ...errors import InputError, first_line
from ...evaluate.scoring import score
from ...models.acceleration import accelerate
from ...progress import silent
from ..calibrate.corpus import Corpus
from ..calibrate.sampling import held_whole
from ..job import Job
from ..journal import Journal
from .distill import distill
from .refit import refit


def _patched(written: Checkpoint, patch: Weights) -> nn.Module:
    model = written.plain_model()
    mx.eval(model.parameters())
    model.load_weights(list(patch.items()), strict=False)
    return accelerate(model, written.config, lazy=True)


def _kl(original: nn.Module, model: nn.Module, windows: np.ndarray) -> float:
    try:
        return score(model, windows, original, silent).kl or 0.0
    except InputError:  # its logits are not finite
        return math.inf


def refine(job: Job, folder: Path, corpus: Corpus, journal: Journal) -> Weights:
    """Better values for some tensors of the model in `folder`."""
    written, source = Checkpoint.open(folder), job.original
    stored = {name: x.dtype for name, x in read_weights(folder).items()}
    refitted = refit(job, written, corpus.refitting, journal)
    original: nn.Module = Streamed(source.checkpoint, source.layout.decoder_layers)
    if held_whole(source):
        original = source.checkpoint.model()
    kept: Weights = {}
    least = _kl(original, _patched(written, kept), corpus.validation)

    def keep_closest(step: str, patches: Iterable[Weights]) -> None:
        nonlocal kept, least
        before = kept
        for patch in patches:
            kl = _kl(original, _patched(written, before | patch), corpus.validation)
            if kl < least:
                kept, least = before | patch, kl
        if kept is before:
            job.notes.add(f"{step} did not help on unseen text, and was left out.")

    if refitted:
        keep_closest("Refitting", [refitted])
    if not job.calibration.refines:
        return kept
    try:
        trained = distill(
            job,
            original,
            _patched(written, kept),
            windows=corpus.training,
            stored=stored,
            journal=journal,
        )
    except (ValueError, RuntimeError) as error:
        if not kernels.lacks_gradient(error):
            raise
        job.notes.add(f"Nothing is distilled: the model has no gradient. ({first_line(error)})")
    else:
        keep_closest("Distillation", trained)
    return kept
