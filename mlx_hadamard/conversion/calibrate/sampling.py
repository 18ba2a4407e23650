"""Text that the model writes itself, as in "LLM-QAT" (Liu et al., 2023)."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten
from mlx_lm.models.cache import make_prompt_cache

from ... import kernels
from ...errors import InputError
from ...models.acceleration import accelerate
from ...progress import Progress
from ...quant.codecs.registry import scheme_of
from ...ranks import Ranks
from ..resources import free_memory
from ..source.opening import Source
from .openings import FREE, open_windows

_MOST_ROWS = 128
_ALWAYS_HELD_BYTES = 1 << 30
_COPY_SCHEME = {"group_size": 64, "bits": 4}


def held_whole(source: Source) -> bool:
    """Where memory is the host's, a large source is never held: the peak would follow its depth.

    It must not depend on what is free just now, or a second run could sample other text.
    """
    room = int(mx.device_info()["total_memory"]) // 2 if kernels.on_cuda() else _ALWAYS_HELD_BYTES
    return source.parameters * source.dtype.size <= room


def check_sampler(source: Source, cure: str) -> None:
    """Refuse at once if the model that would sample does not fit."""
    whole, free = held_whole(source), free_memory()
    needed = source.parameters * (source.dtype.size if whole else 4.5 / 8)
    if needed > 0.9 * free:
        raise InputError(
            f"{'The' if whole else 'A 4-bit copy of the'} model takes {needed / 1e9:.1f} GB, "
            f"and {free / 1e9:.1f} GB are free. {cure}."
        )


def sampler(source: Source, *, merged: bool = True) -> nn.Module:
    """The source, or if that is large a copy with plain 4-bit rounding, made a layer at a time."""
    model = source.checkpoint.plain_model()
    layers = dict(model.named_modules())
    for path, shape in () if held_whole(source) else source.layout.shapes.items():
        fits = shape[-1] % _COPY_SCHEME["group_size"] == 0 and not scheme_of(layers[path])
        if fits and path not in source.layout.read_directly:
            packed = layers.pop(path).to_quantized(**_COPY_SCHEME)
            mx.eval(packed.parameters())
            model.update_modules(tree_unflatten([(path, packed)]))
    return accelerate(model, source.checkpoint.config, merged=merged)


def _fresh_cache(model: nn.Module, length: int) -> list[object]:
    cache = make_prompt_cache(model)
    for layer in cache:
        if hasattr(layer, "step"):
            layer.step = length  # grow once, and no further than is needed
    return cache


def _rows_at_once(source: Source, model: nn.Module, length: int) -> int:
    cache = _fresh_cache(model, length)
    model(mx.zeros((1, 1), mx.int32), cache=cache)
    per_row = sum(layer.nbytes for layer in cache)  # type: ignore[attr-defined]
    size = source.parameters * source.dtype.size
    room = max(2 << 30, size // 2) if held_whole(source) else size // 20
    return int(np.clip(room // max(per_row, 1), 1, _MOST_ROWS))


def sample(
    source: Source, shape: tuple[int, int], *, seed: int, ranks: Ranks, progress: Progress
) -> np.ndarray:
    """(windows, length) tokens, on every rank."""
    count, length = shape
    rng, own = np.random.default_rng(seed), ranks.share(count)
    windows = open_windows(source, count, length, rng)[own]
    uniform = rng.random((count, length), np.float32)[own]
    model = sampler(source)
    mx.eval(model.parameters())
    kernels.return_memory()
    needed = -(-len(windows) // _rows_at_once(source, model, length))
    batches = np.array_split(np.arange(len(windows)), needed) if needed else []
    for index, rows in enumerate(batches):
        cache = _fresh_cache(model, length)
        for at in range(1, length):
            logits = model(mx.array(windows[rows, at - 1 : at]), cache=cache)[:, -1]
            drawn = np.array(kernels.sample(logits, mx.array(uniform[rows, at])))
            windows[rows, at] = np.where(windows[rows, at] == FREE, drawn, windows[rows, at])
            progress("Sampling text", index * (length - 1) + at, len(batches) * (length - 1))
    return np.array(ranks.joined(mx.array(windows)))
