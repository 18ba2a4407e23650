"""Reads back what was written, and compares it with the original."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ... import kernels
from ...checkpoint.files import MTP_FILE, language_bytes, weight_bytes
from ...checkpoint.loading import Checkpoint
from ...checkpoint.streaming import Streamed
from ...errors import NotFinite
from ...evaluate.scoring import score
from ..job import Job


@dataclass(frozen=True, kw_only=True)
class Verdict:
    bytes: int
    bits_per_weight: float
    kl: float
    top1_agreement: float
    notes: tuple[str, ...]


def verify(job: Job, folder: Path, windows: np.ndarray) -> Verdict:
    kernels.return_memory()
    pair = Checkpoint.open(folder), job.original.checkpoint
    written, original = (Streamed(each, job.source.layout.decoder_layers) for each in pair)
    try:
        check = score(written, windows, original, job.progress)
    except NotFinite:
        check = score(replace(written, in_float32=True), windows, original, job.progress)
        job.notes.add(
            "The converted model overflows float16 on this GPU, so its KL is measured in float32. "
            "It runs only on a CPU. Use --dtype bfloat16."
        )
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
