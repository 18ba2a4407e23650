"""Text that the model writes itself, as in "LLM-QAT" (Liu et al., 2023)."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten
from mlx_lm.models.cache import make_prompt_cache

from ... import kernels
from ...cache.rewinding import leaves
from ...checkpoint.streaming import read_weights_of
from ...errors import InputError
from ...kernels import free_memory
from ...kernels.gpu.tensor_cores.product import MOST_TOKENS
from ...models.acceleration import accelerate
from ...models.compiling import program_of
from ...models.layers import EXPERTS
from ...models.rebinding import attend_on_kernels
from ...progress import Progress
from ...quant.codecs.registry import scheme_of
from ...ranks import Ranks
from ..source.opening import Source
from .openings import FREE, open_windows

_FEWEST_ROWS, _MOST_ROWS = 8, 260
_ALWAYS_HELD_BYTES = 1 << 30
_COPY_SCHEME = {"group_size": 64, "bits": 4}


def held_whole(source: Source) -> bool:
    """A GPU holds a source that fills half of it. A CPU only a small one, to keep the peak low.

    It must not depend on what is free just now, or a second run could sample other text.
    """
    room = (kernels.gpu_memory() or min(2 * _ALWAYS_HELD_BYTES, kernels.memory_limit())) // 2
    return source.parameters * source.dtype.size <= room


def sampler_bytes(source: Source) -> int:
    """Of the weights of the model that `sampler` makes."""
    return int(source.parameters * (source.dtype.size if held_whole(source) else 4.5 / 8))


def check_sampler(source: Source) -> None:
    """Refuse at once if the model that would sample does not fit."""
    whole, free = held_whole(source), free_memory()
    needed = sampler_bytes(source)
    if needed > 0.9 * free:
        raise InputError(
            f"{'The' if whole else 'A 4-bit copy of the'} model takes {needed / 1e9:.1f} GB, "
            f"and {free / 1e9:.1f} GB are free. Give --calibration FILE."
        )


def sampler(source: Source) -> nn.Module:
    """The source, or if that is large a copy with plain 4-bit rounding, made a layer at a time."""
    model = source.checkpoint.plain_model()
    layers = dict(model.named_modules())
    for path, shape in () if held_whole(source) else source.layout.shapes.items():
        fits = shape[-1] % _COPY_SCHEME["group_size"] == 0 and not scheme_of(layers[path])
        if fits and path not in source.layout.read_directly:
            read_weights_of(layers[path])
            packed = layers.pop(path).to_quantized(**_COPY_SCHEME)
            mx.eval(packed.parameters())
            model.update_modules(tree_unflatten([(path, packed)]))
    for layer in model.modules():
        if isinstance(layer, EXPERTS):  # CUDA would copy a slice of a joined stack at every step
            read_weights_of(layer)
            layer.weight = mx.contiguous(layer.weight)
            mx.eval(layer.weight)
    read_weights_of(model)
    if program_of(accelerate(model, source.checkpoint.config)) is None and kernels.on_cpu():
        attend_on_kernels(model)
    return model


def _fresh_cache(model: nn.Module, length: int) -> list[object]:
    cache = make_prompt_cache(model)
    for layer in leaves(cache):
        if hasattr(layer, "step"):
            layer.step = length  # grow once, and no further than is needed
    return cache


def caches_of(source: Source, length: int) -> list[Any]:
    """Each layer's, with room for one sequence. This is lazy, and reads no weights."""
    model = accelerate(source.checkpoint.plain_model(), source.checkpoint.config, lazy=True)
    with kernels.reference_only():
        model(mx.zeros((1, 1), mx.int32), cache=(cache := _fresh_cache(model, length)))
    return list(leaves(cache))


def cache_bytes(source: Source, length: int) -> int:
    return sum(layer.nbytes for layer in caches_of(source, length))


def rows_at_once(source: Source, per_row: int) -> int:
    """How many windows are sampled side by side, if the cache of each takes `per_row` bytes."""
    size = source.parameters * source.dtype.size
    if total := kernels.gpu_memory():
        room = (total - sampler_bytes(source)) // 3
    elif held_whole(source):
        room = 2 << 30
    else:  # each step reads all the weights, however few rows there are
        fewest = _FEWEST_ROWS * (4 if source.layout.experts_per_token else 1)
        room = max(size // 20, min(fewest * per_row, 1 << 30))
    room = min(room, (kernels.memory_limit() - sampler_bytes(source)) // 3)
    rows = int(np.clip(room // max(per_row, 1), 1, _MOST_ROWS))
    if kernels.on_cuda() and not held_whole(source) and rows < 5 * MOST_TOKENS:
        return min(rows, MOST_TOKENS)  # for more, each step unpacks the whole copy
    return rows


def sample(
    source: Source,
    shape: tuple[int, int],
    *,
    seed: int,
    ranks: Ranks,
    progress: Progress,
    steering: bool = True,
) -> np.ndarray:
    """(windows, length) tokens, on every rank."""
    count, length = shape
    rng, own = np.random.default_rng(seed), ranks.share(count)
    windows = open_windows(source, shape, rng, steering)[own]
    uniform = rng.random((count, length), np.float32)[own]
    model = sampler(source)
    mx.eval(model.parameters())
    kernels.return_memory()
    needed = -(-len(windows) // rows_at_once(source, cache_bytes(source, length)))
    # All have one size, since a GPU compiles for each. The last may repeat a few of its windows.
    size = -(-len(windows) // max(needed, 1))
    batches = np.minimum(np.arange(needed * size), len(windows) - 1).reshape(needed, size)
    for index, rows in enumerate(batches):
        cache = _fresh_cache(model, length)
        for at in range(1, length):
            logits = model(mx.array(windows[rows, at - 1 : at]), cache=cache)[:, -1]
            drawn = np.array(kernels.sample(logits, mx.array(uniform[rows, at])))
            windows[rows, at] = np.where(windows[rows, at] == FREE, drawn, windows[rows, at])
            progress("Sampling text", index * (length - 1) + at, len(batches) * (length - 1))
    return np.array(ranks.joined(mx.array(windows)))
