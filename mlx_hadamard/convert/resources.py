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
from .recipe import EFFORTS, Recipe
from .source import Source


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


def training_memory(source: Source, recipe: Recipe) -> int:
    """A lower bound for a backward pass: the packed model, and what each layer reads and gives."""
    bits = recipe.bpw or (recipe.grid.bits if recipe.grid else 0)
    window = min(EFFORTS[recipe.effort].window, recipe.calibration_tokens)
    values = sum(shape[-1] + shape[-2] for shape in source.layout.shapes.values())
    size = kernels.compute_dtype(source.dtype).size
    return int(source.parameters * bits / 8) + 2 * size * values * window


def refitting_memory(source: Source, recipe: Recipe) -> int:
    """A lower bound: for twice the calibration tokens, a wide layer's input and three streams."""
    layout = source.layout
    size = kernels.compute_dtype(source.dtype).size
    return 2 * recipe.calibration_tokens * (layout.widest + 3 * layout.width) * size


def disk_needed(source: Source, recipe: Recipe) -> int:
    """The weights twice: block by block as they are finished, and then as shards.

    Refitting also keeps about a quarter of them in float32.
    """
    bits = recipe.grid.bits if recipe.grid else 8 * (recipe.dtype or source.dtype).size
    return int(source.parameters * (2 * (recipe.bpw or bits) / 8 + recipe.refines))


def check_resources(
    source: Source, recipe: Recipe, ranks: int, folder: Path | None, kept: int
) -> None:
    """`folder` is where this rank writes, if it does. `kept` bytes are written there already."""
    needed, free = memory_needed(source, recipe.calibration_tokens // ranks), free_memory()
    training = max(training_memory(source, recipe), refitting_memory(source, recipe))
    if recipe.refines and training > free:
        raise InputError(
            f"--effort best needs at least {training / 1e9:.1f} GB of memory, and "
            f"{free / 1e9:.1f} GB are free. Use --effort default, or a larger machine."
        )
    if needed > free:
        raise InputError(
            f"This needs at least {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are "
            "free. Lower --calibration-tokens, or use a larger machine."
        )
    needed = disk_needed(source, recipe) - kept
    if folder is not None and needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"This needs {needed / 1e9:.2f} GB of disk in {folder.parents[1]}, and "
            f"{free / 1e9:.2f} GB are free. Make room, or choose another output."
        )


def recycling_activations() -> contextlib.AbstractContextManager[None]:
    """Each backward pass frees and asks for the same large buffers."""
    return kernels.recycling_buffers(min(free_memory() // 3, 6 << 30))
