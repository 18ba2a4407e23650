"""A linear's rotated weights before any rounding, which the journal keeps for refitting."""

from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...quant.codecs.protocol import MatrixInfo
from ...quant.covariance import Covariance
from ...rotate.balance import Transform
from ...rotate.rows import Tensor, rows_of
from ..job import Job
from ..journal import Journal


def unrounded_entry(path: str) -> str:
    return f"unrounded-{path}"


def save_unrounded(
    journal: Journal, path: str, weight: Tensor, info: MatrixInfo, transform: Transform | None
) -> None:
    """In float16, whose error is a thousandth of 8 bits', scaled to fill its range."""
    rows = rows_of(weight)
    scale = max(float(mx.abs(rows[part]).max()) for part in rows.slices()) / 2**15 or 1.0
    tensors = {"weight": rows.then(lambda x: x / scale).whole(mx.float16)}
    if info.gradients is not None:
        tensors["gradients"] = mx.array(info.gradients, mx.float32)
    if found := info.covariance:
        tensors |= {"slabs": found.slabs.astype(mx.bfloat16), "rows": mx.array(found.rows)}
    if transform:
        tensors["multiplier"] = transform.multiplier
    journal.save(unrounded_entry(path), scale, tensors)


class Unrounded(NamedTuple):
    weight: mx.array
    info: MatrixInfo
    multiplier: mx.array | None  # of each channel of its input, wherever that is applied

    @classmethod
    def load(cls, journal: Journal, path: str, job: Job, dtype: mx.Dtype) -> "Unrounded":
        scale, saved = journal.read(unrounded_entry(path)), journal.tensors(unrounded_entry(path))
        weight = (saved["weight"].astype(mx.float32) * scale).astype(dtype)
        mx.eval(weight)
        info = MatrixInfo(weight.shape, seed=job.target.seed)
        if "gradients" in saved:
            info = replace(info, gradients=np.array(saved["gradients"], np.float64))
        if "slabs" in saved:
            found = Covariance(saved["slabs"].astype(mx.float32), np.array(saved["rows"]))
            info = replace(info, covariance=found)
        return cls(weight, info, saved.get("multiplier"))
