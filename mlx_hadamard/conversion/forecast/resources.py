"""What a conversion needs and what the machine has, compared before any work."""

import contextlib
import math
import shutil
from pathlib import Path

import mlx.core as mx

from ... import kernels
from ...errors import InputError
from ...kernels import free_memory
from ..job import Job
from .memory import memory_by_step
from .sizes import covariance_entries, packed_size, refitted_paths, tokens_of_a_pass, trained_size


def disk_needed(job: Job) -> int:
    """The weights twice: stage by stage as they are finished, and then as shards.

    A refitted weight is also kept in float16, as it was solved again, and in the final patch.
    Distillation's state has three values for each that it trains, and is there twice in a save.
    Before all that, a backward pass keeps each decoder layer's input. What it finds stays.
    """
    shapes, packed = job.source.layout.shapes, packed_size(job)
    refitted = sum(math.prod(shapes[path]) for path in refitted_paths(job))
    training = 3 * trained_size(job)
    patching = max(packed * refitted, training)
    weights = 2 * packed * job.source.parameters + (2 + packed) * refitted + training + patching
    layout, computed = job.source.layout, kernels.compute_dtype(job.source.dtype).size
    calls = sum(layout.decoder_layers.values())
    inputs = computed * tokens_of_a_pass(job) * layout.width * (calls + 1)
    covariances = covariance_entries(job, [*shapes, *refitted_paths(job)])
    prices = job.window * job.differentiated_windows * len(shapes)
    return int(max(weights, inputs) + 2 * covariances + 4 * prices)


def _cure(job: Job, step: str) -> str | None:
    """The flag that makes a step smaller, or does without it."""
    cures = {
        "sampling": "Give --calibration FILE",
        "measuring": f"Give {job.without_gradients}",
        "decoder layers": "Lower --calibration-tokens",
        "refining": f"Use --effort {'default' if job.calibration.refines else 'fast'}",
    }
    in_float32 = job.target.plan.in_weights
    return cures.get(step, "Use --rotation online" if in_float32 else None)


def _check_memory(job: Job) -> None:
    steps, free = memory_by_step(job), free_memory()
    too_large = [step for step, size in steps.items() if size > free]
    if not too_large:
        return
    cures = [_cure(job, step) for step in too_large]
    what = f"--effort {job.calibration.effort}" if too_large == ["refining"] else "This"
    advice = ". ".join(dict.fromkeys(filter(None, cures))) + ", or use" if all(cures) else "Use"
    limited = kernels.memory_limit() < max(steps.values()) + mx.get_active_memory()
    larger = "higher --memory-limit" if limited else "larger machine"
    raise InputError(
        f"{what} needs about {max(steps.values()) / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB "
        f"are free{' for the GPU' * kernels.on_metal()}. {advice} a {larger}."
    )


def _check_buffers(job: Job) -> None:
    limit = kernels.largest_buffer()
    size = 4 if job.target.plan.in_weights else job.source.dtype.size
    for path, shape in job.source.layout.shapes.items():
        if limit is not None and (needed := size * math.prod(shape)) > limit:
            raise InputError(
                f"{path} takes {needed / 1e9:.1f} GB, and this Mac's GPU allows one array "
                f"{limit / 1e9:.1f} GB. Use a Mac with more memory."
            )


def check_resources(jobs: list[Job], folder: Path | None, kept: int) -> None:
    """The outputs take turns in memory, and are all on the disk at once."""
    for job in jobs:
        _check_buffers(job)
        _check_memory(job)
    needed = sum(map(disk_needed, jobs)) - kept
    if folder is not None and needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"This needs {needed / 1e9:.2f} GB of disk in {folder}, and "
            f"{free / 1e9:.2f} GB are free. Make room, or choose another output."
        )


def recycling_activations() -> contextlib.AbstractContextManager[None]:
    """Each backward pass frees and asks for the same large buffers."""
    return kernels.recycling_buffers(min(free_memory() // 3, 6 << 30))
