"""What every step of a conversion works with."""

from dataclasses import dataclass

import mlx.core as mx

from ..progress import Progress
from ..team import Team
from .notes import Notes
from .recipe import Recipe
from .source import Source


@dataclass(frozen=True)
class Job:
    original: Source
    source: Source  # the original, or for `--rotation fused` that with its residual stream rotated
    recipe: Recipe
    notes: Notes
    team: Team
    progress: Progress

    @property
    def dtype(self) -> mx.Dtype:
        return self.recipe.dtype or self.original.dtype
