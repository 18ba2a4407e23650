"""What every step of a conversion works with."""

from dataclasses import dataclass

import mlx.core as mx

from ..progress import Progress
from ..ranks import Ranks
from .notes import Notes
from .recipe import Calibration, Target
from .source.opening import Source


@dataclass(frozen=True, kw_only=True)
class Job:
    original: Source
    source: Source  # the original, or for `--rotation fused` that with its residual stream rotated
    calibration: Calibration
    target: Target
    notes: Notes
    ranks: Ranks
    progress: Progress

    @property
    def dtype(self) -> mx.Dtype:
        return self.target.dtype or self.original.dtype
