"""A linear's rotated weights before any rounding, which the journal keeps for refitting."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...quant.codecs.protocol import MatrixInfo
from ...rotate.rows import Tensor, rows_of
from ..job import Job
from ..journal import Journal


def unrounded_entry(path: str) -> str:
    return f"unrounded-{path}"


def save_unrounded(journal: Journal, path: str, weight: Tensor, info: MatrixInfo) -> None:
    """In float16, whose error is a thousandth of 8 bits', scaled to fill its range."""
    rows = rows_of(weight)
    scale = max(float(mx.abs(rows[part]).max()) for part in rows.slices()) / 2**15 or 1.0
    tensors = {"weight": rows.then(lambda x: x / scale).whole(mx.float16)}
    if info.gradients is not None:
        tensors["gradients"] = mx.array(info.gradients, mx.float32)
    journal.save(unrounded_entry(path), scale, tensors)


class Unrounded(NamedTuple):
    weight: mx.array
    info: MatrixInfo

    @classmethod
    def load(cls, journal: Journal, path: str, job: Job, dtype: mx.Dtype) -> "Unrounded":
        scale, saved = journal.read(unrounded_entry(path)), journal.tensors(unrounded_entry(path))
        weight = (saved["weight"].astype(mx.float32) * scale).astype(dtype)
        mx.eval(weight)
        gradients = np.array(saved["gradients"], np.float64) if "gradients" in saved else None
        return cls(weight, MatrixInfo(weight.shape, seed=job.target.seed, gradients=gradients))
