"""Reads back what was written, and compares it with the original."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ... import kernels
from ...checkpoint.files import MTP_FILE, language_bytes, weight_bytes
from ...checkpoint.loading import Checkpoint
from ...checkpoint.streaming import Streamed
from ...evaluate.scoring import score
from ..job import Job
from ..overflow import streamed


@dataclass(frozen=True, kw_only=True)
class Verdict:
    bytes: int
    bits_per_weight: float
    kl: float
    top1_agreement: float
    notes: tuple[str, ...]


def verify(job: Job, folder: Path, windows: np.ndarray) -> Verdict:
    kernels.return_memory()
    original = Streamed(job.original.checkpoint, job.source.layout.decoder_layers)
    check = score(streamed(job, Checkpoint.open(folder)), windows, original, job.progress)
    assert check.kl is not None and check.top1_agreement is not None
    heads = folder / MTP_FILE
    size = weight_bytes(folder) + (heads.stat().st_size if heads.exists() else 0)
    if job.target.size and not 0.98 <= (share := size / job.target.size) <= 1:
        job.notes.add(f"The weight files take {share:.1%} of the size that was asked for.")
    return Verdict(
        bytes=size,
        bits_per_weight=8 * language_bytes(folder) / job.source.parameters,
        kl=check.kl,
        top1_agreement=check.top1_agreement,
        notes=tuple(job.notes.lines),
    )
