"""`--effort best`: steps that follow the default's, each kept only if it helps on unseen text."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .. import kernels
from ..errors import first_line
from ..models.building import Weights
from ..models.files import read_weights
from ..models.loading import Checkpoint, accelerate
from ..models.streaming import Streamed
from .calibration import Text
from .distill import distill
from .job import Job
from .journal import Journal
from .refit import refit
from .sampling import held_whole

Model = Callable[[mx.array], mx.array]


def _patched(written: Checkpoint, patch: Weights) -> nn.Module:
    model = written.plain_model()
    model.load_weights(list(patch.items()), strict=False)
    return accelerate(model, written.config, merged=False)


def _closer(original: Model, first: Model, second: Model, windows: np.ndarray) -> bool:
    """Whether `second` has the lower KL. If it is not finite, it has not."""
    gain = 0.0
    for window in windows:
        wanted, *found = (model(mx.array(window[None]))[0] for model in (original, first, second))
        before, after = (float(kernels.divergence(wanted, x)[0].sum()) for x in found)
        gain += before - after
    return gain > 0


def refine(job: Job, folder: Path, text: Text, journal: Journal) -> Weights:
    """Better values for some tensors of the model in `folder`."""
    written, source = Checkpoint.open(folder), job.original
    kept: Weights = {}
    stored = {name: x.dtype for name, x in read_weights(folder).items()}
    refitted = refit(job, written, text.calibration, journal)
    original: Model = Streamed(source.checkpoint, source.layout.blocks)
    if held_whole(source):
        original = source.checkpoint.model()

    def better(step: str, patch: Weights) -> Weights:
        pair = _patched(written, kept), _patched(written, kept | patch)
        if _closer(original, *pair, text.validation):
            return kept | patch
        job.notes.add(f"{step} did not help on unseen text, and was left out.")
        return kept

    if refitted:
        kept = better("Refitting", refitted)
    try:
        trained = distill(job, original, _patched(written, kept), text.training, stored, journal)
    except ValueError as error:
        job.notes.add(f"Nothing is distilled: the model has no gradient. ({first_line(error)})")
        return kept
    return better("Distillation", trained)
