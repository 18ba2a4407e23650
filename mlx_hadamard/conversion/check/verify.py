"""Reads back what was written, and compares it with the original."""

from dataclasses import dataclass
from pathlib import Path

from ... import kernels
from ...checkpoint.files import MTP_FILE, language_bytes, weight_bytes
from ...checkpoint.loading import Checkpoint
from ..job import Job
from ..source.overflow import streamed
from .held_out import HeldOut


@dataclass(frozen=True, kw_only=True)
class Metrics:
    bytes: int
    bits_per_weight: float
    kl: float
    top1_agreement: float
    notes: tuple[str, ...]


def verify(job: Job, folder: Path, held_out: HeldOut) -> Metrics:
    kernels.return_memory()
    kl, agreement = held_out.closeness(streamed(job, Checkpoint.open(folder)), job.progress)
    heads = folder / MTP_FILE
    size = weight_bytes(folder) + (heads.stat().st_size if heads.exists() else 0)
    if job.target.size and not 0.98 <= (share := size / job.target.size) <= 1:
        job.notes.add(f"The weight files take {share:.1%} of the size that was asked for.")
    return Metrics(
        bytes=size,
        bits_per_weight=8 * language_bytes(folder) / job.source.parameters,
        kl=kl,
        top1_agreement=agreement,
        notes=tuple(job.notes.lines),
    )
