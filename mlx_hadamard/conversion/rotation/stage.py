"""Rotates one stage as the target asks. The stage's own weights stay as they are."""

from collections.abc import Iterator

import mlx.core as mx

from ...errors import InputError
from ...models.families import family_of
from ..calibrate.layerwise import Stage
from ..job import Job
from .folding import fold_scales
from .groups import RotatedGroup, groups_of
from .online import rotate_online


def _refuse_overflow(stage: Stage) -> None:
    for paths, statistics in stage.inputs.items():
        if not mx.isfinite(statistics.energy()).all():
            raise InputError(
                f"The input of {paths[0]} is not finite: the source overflows in its own dtype. "
                "Save it as bfloat16 or float32."
            )


def rotate_stage(stage: Stage, paths: list[str], job: Job) -> Iterator[RotatedGroup]:
    """The layers in `paths`, by their input. A group's weights are final once it is given."""
    _refuse_overflow(stage)
    family, groups = family_of(job.source.checkpoint.config), groups_of(stage, paths)
    if job.target.plan.at_run_time:
        return rotate_online(stage, groups, family, job.target)
    if job.target.plan.in_weights:
        return fold_scales(stage, groups, job)
    return (RotatedGroup(group, {}) for group in groups)
