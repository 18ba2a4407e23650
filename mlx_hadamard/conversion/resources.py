"""What a conversion needs and what the machine has, compared before any work."""

import contextlib
import math
import os
import re
import shutil
from pathlib import Path

import mlx.core as mx

from .. import kernels
from ..errors import InputError
from .job import Job
from .recipe import EFFORTS
from .source.opening import Source


def _container_room() -> int:
    folder = Path("/sys/fs/cgroup")
    held = re.search(r"^anon (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)
    return int((folder / "memory.max").read_text()) - int(held[1] if held else 0)


def free_memory() -> int:
    """Bytes that the default device could still give."""
    if not kernels.on_cpu():
        info = mx.device_info()
        return int(info.get("free_memory") or info["memory_size"]) + mx.get_cache_memory()
    rooms = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    with contextlib.suppress(OSError):
        free = re.findall(r"(?:MemAvailable|SwapFree): +(\d+)", Path("/proc/meminfo").read_text())
        rooms = [1024 * sum(map(int, free))] if free else rooms
    with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
        rooms.append(_container_room())
    return min(rooms)


def memory_needed(source: Source, tokens: int) -> int:
    """A lower bound: the largest stage in float32, its largest Hessian, and the activations."""
    layout = source.layout
    stages = dict.fromkeys(layout.stages, 0)
    for path, shape in layout.shapes.items():
        stages[layout.stage_of(path)] += 4 * math.prod(shape)
    activations = 2 * tokens * layout.width * source.dtype.size
    return max(stages.values()) + 3 * 4 * layout.widest**2 + activations


def training_memory(job: Job) -> int:
    """A lower bound for a backward pass: the packed model, and what each layer reads and gives."""
    bits = job.target.bpw or (job.target.scheme.bits if job.target.scheme else 0)
    window = min(EFFORTS[job.calibration.effort].window, job.calibration.tokens)
    values = sum(shape[-1] + shape[-2] for shape in job.source.layout.shapes.values())
    size = kernels.compute_dtype(job.source.dtype).size
    return int(job.source.parameters * bits / 8) + 2 * size * values * window


def refitting_memory(job: Job) -> int:
    """A lower bound: for twice the calibration tokens, a wide layer's input and three streams."""
    layout = job.source.layout
    size = kernels.compute_dtype(job.source.dtype).size
    return 2 * job.calibration.tokens * (layout.widest + 3 * layout.width) * size


def disk_needed(job: Job) -> int:
    """The weights twice: stage by stage as they are finished, and then as shards.

    Refitting also keeps about a quarter of them in float32.
    """
    bits = (
        job.target.scheme.bits
        if job.target.scheme
        else 8 * (job.target.dtype or job.source.dtype).size
    )
    return int(job.source.parameters * (2 * (job.target.bpw or bits) / 8 + job.calibration.refines))


def check_resources(job: Job, folder: Path | None, kept: int) -> None:
    """`folder` is where this rank writes, if it does. `kept` bytes are written there already."""
    needed, free = (
        memory_needed(job.source, job.calibration.tokens // job.ranks.size),
        free_memory(),
    )
    training = max(training_memory(job), refitting_memory(job))
    if job.calibration.refines and training > free:
        raise InputError(
            f"--effort best needs at least {training / 1e9:.1f} GB of memory, and "
            f"{free / 1e9:.1f} GB are free. Use --effort default, or a larger machine."
        )
    if needed > free:
        raise InputError(
            f"This needs at least {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are "
            "free. Lower --calibration-tokens, or use a larger machine."
        )
    needed = disk_needed(job) - kept
    if folder is not None and needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"This needs {needed / 1e9:.2f} GB of disk in {folder.parents[1]}, and "
            f"{free / 1e9:.2f} GB are free. Make room, or choose another output."
        )


def recycling_activations() -> contextlib.AbstractContextManager[None]:
    """Each backward pass frees and asks for the same large buffers."""
    return kernels.recycling_buffers(min(free_memory() // 3, 6 << 30))
