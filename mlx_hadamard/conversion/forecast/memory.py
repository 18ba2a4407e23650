"""The peak memory of each step of a conversion, worked out from shapes alone.

Each figure adds up the large arrays that are alive at the step's worst moment. The factors count
copies. `python -m scripts.benchmarks.memory` measures the same steps: run it after changing one.
"""

import math

from ... import kernels
from ...evaluate.scoring import rows_compared
from ...kernels.gpu.tensor_cores.product import MOST_TOKENS
from ...models.settings import context_limit
from ...quant import feedback
from ..calibrate import sampling
from ..calibrate.backward import windows_differentiated_at_once
from ..calibrate.layerwise import windows_at_once
from ..check import held_out
from ..job import Job
from ..recipe import EFFORTS
from ..source.reading import TEXT
from .sizes import (
    Sizes,
    covariance_entries,
    refitted_paths,
    sizes_of,
    tokens_of_a_pass,
    trained_size,
)

RECYCLED_BYTES = 128 << 20  # of freed buffers, that MLX may keep


def _copies(on_cpu: float, on_gpu: float) -> float:
    """A GPU frees the arrays of a batch of work only once all of it is done."""
    return on_cpu if kernels.on_cpu() else on_gpu


def _recurs(sizes: Sizes, paths: list[str]) -> bool:
    return bool(paths) and sizes.job.source.layout.stage_of(paths[0]) in sizes.recurrent


def _running(sizes: Sizes, paths: list[str], tokens: int) -> float:
    """What a decoder layer makes of so many tokens. A recurrence makes most, in float32."""
    copies = _copies(2, 5) if _recurs(sizes, paths) else _copies(0.5, 1)
    return tokens * sizes.values(paths) * sizes.computed * copies


def _held(sizes: Sizes, paths: list[str]) -> int:
    """The peak of reading these layers. Experts are stacked by a copy, and fusing takes two."""
    if sizes.job.target.plan.in_weights:
        return 4 * sizes.weights(paths) + (4 + sizes.stored) * sizes.largest(paths)
    return sizes.stored * (sizes.weights(paths) + sizes.largest_stack(paths))


def _reading(sizes: Sizes) -> float:
    """The source scores a short text, with one decoder layer in memory at a time."""
    layers = map(sizes.paths, sizes.job.source.layout.decoder_layers)
    layer = max((sizes.weights(paths) + sizes.largest_stack(paths) for paths in layers), default=0)
    text = sizes.job.source.tokenizer.encode(TEXT, add_special_tokens=False, verbose=False)
    tokens = len(text[: context_limit(sizes.job.source.checkpoint.config)])
    outer = sizes.stored * sizes.weights(sizes.paths(""))
    return outer + max(sizes.stored * layer, tokens * sizes.logits)


def _making_sampler(sizes: Sizes) -> float:
    source = sizes.job.original
    if sampling.held_whole(source):
        return sampling.sampler_bytes(source) + 2 * sizes.stored * sizes.largest_stack(
            list(source.layout.shapes)
        )
    done = peak = 0.0
    share = sampling.sampler_bytes(source) / source.parameters
    for path in source.layout.shapes:
        done += share * sizes.weights([path])
        peak = max(peak, done + sizes.stored * sizes.weights([path]))
    return peak


def sampled_batches(sizes: Sizes) -> tuple[int, int, int]:
    """Their number, the windows in each, and the bytes of one window's cache."""
    source, effort = sizes.job.original, EFFORTS[sizes.job.calibration.effort]
    per_row = sampling.cache_bytes(source, sizes.window)
    windows = math.ceil(sizes.tokens / sizes.window) + effort.held_out
    batches = math.ceil(windows / sampling.rows_at_once(source, per_row))
    return batches, math.ceil(windows / batches), per_row


def _sampling(sizes: Sizes) -> float:
    source, (_, rows, per_row) = sizes.job.original, sampled_batches(sizes)
    per_row *= 2 if sizes.recurrent else 1  # a step makes new states
    running: float = sampling.sampler_bytes(source) + rows * (per_row + 2 * sizes.logits)
    if kernels.on_cuda() and not sampling.held_whole(source) and rows > MOST_TOKENS:
        # It unpacks what it multiplies, and runs ahead until half of the memory is in use.
        layer = max(sizes.weights(sizes.paths(stage)) for stage in source.layout.decoder_layers)
        least = running + sizes.stored * (sizes.largest(sizes.paths("")) + 2 * layer)
        ahead = running + sizes.stored * source.parameters
        running = max(least, min(ahead, (kernels.gpu_memory() or 0) / 2))
    return max(_making_sampler(sizes), running)


def _solving(sizes: Sizes, stage: str, tokens: int) -> float:
    layout, paths = sizes.job.source.layout, sizes.paths(stage)
    widest = max((sizes.shape(path)[-1] for path in paths), default=1)
    hessian, hidden = 4 * widest**2, tokens * layout.width * sizes.computed
    statistics, gathering = 6 * covariance_entries(sizes.job, paths), 0.0
    for first in (group[0] for group in layout.groups if group[0] in paths):
        width, routed = sizes.shape(first)[-1], sizes.experts_per_token.get(first)
        kept = tokens * routed * width * sizes.computed if routed else 4 * width**2
        statistics += kept
        if routed:  # a stack's tokens are picked, joined and sorted, and a router has favourites
            count, height = sizes.shape(first)[:2]
            share = min(1.5 * feedback.matrices_at_once(height, width) / count, 1)
            gathering = max(gathering, 3 * share * kept)
    rows = 4 * min(feedback.rows_at_once(widest) * widest, sizes.largest(paths))
    results = sizes.packed * sizes.weights(paths)
    joining = sizes.packed * sizes.largest(paths)  # a matrix's slices are joined by a copy
    factoring = _copies(6 if sizes.job.target.bpw else 4, 5) * hessian  # trials keep two more
    solving = max(factoring, gathering, hessian + results + max(6 * rows, joining))
    weights = (4 if sizes.job.target.plan.in_weights else sizes.stored) * sizes.weights(paths)
    if not stage:
        return max(_held(sizes, paths), weights + statistics + solving)
    at_once = min(windows_at_once(layout, sizes.window) * sizes.window, tokens)
    running = hidden + 2 * hessian + _running(sizes, paths, at_once)
    return max(
        hidden + _held(sizes, paths), weights + statistics + 2 * hidden + max(running, solving)
    )


def _solving_layers(sizes: Sizes, tokens: int) -> float:
    looked_up = tokens * sum(sizes.shape(path)[-1] for path in sizes.embeddings)
    start = _held(sizes, sizes.embeddings) + looked_up * (sizes.stored + sizes.computed)
    layers = sizes.job.source.layout.decoder_layers
    return max([start, *(_solving(sizes, stage, tokens) for stage in layers)])


def _backward_pass(sizes: Sizes, paths: list[str], window: int) -> float:
    """What it keeps of these layers, for one window."""
    return window * 2 * sizes.computed * sizes.values(paths)


def _through_logits(sizes: Sizes, window: int) -> float:
    return window * 4 * 4 * sizes.job.source.layout.vocabulary


def _measuring(sizes: Sizes) -> float:
    """The gradients. A budget's trial pass counts with the solving that follows it."""
    layout, window, tokens = sizes.job.source.layout, sizes.window, tokens_of_a_pass(sizes.job)
    at_once = min(windows_at_once(layout, window) * window, tokens)
    back = min(windows_differentiated_at_once(layout, window) * window, tokens)
    embeddings = sizes.stored * sizes.weights(sizes.embeddings)

    def inside(paths: list[str]) -> float:
        forward = embeddings + _running(sizes, paths, at_once)
        sums = 2 * 4 * covariance_entries(sizes.job, paths)
        kept = _backward_pass(sizes, paths, back) * _copies(4, 6 if _recurs(sizes, paths) else 4)
        return _held(sizes, paths) + max(forward, sums + kept)

    head = _held(sizes, sizes.paths("")) + 5 * window * sizes.logits
    layers = map(sizes.paths, layout.decoder_layers)
    return 3 * tokens * layout.width * sizes.computed + max(head, *map(inside, layers))


def _verifying(sizes: Sizes) -> float:
    """The original is streamed first, and the result beside the original's logits."""
    layout, outer = sizes.job.source.layout, sizes.weights(sizes.paths(""))
    layer = max((sizes.weights(sizes.paths(stage)) for stage in layout.decoder_layers), default=0)
    source, held = sizes.job.original, EFFORTS[sizes.job.calibration.effort].held_out
    tokens = min(held_out.windows_at_once(source, sizes.window), held) * sizes.window
    logits = tokens * sizes.logits
    layers = map(sizes.paths, layout.decoder_layers)
    inside = max((_running(sizes, paths, tokens) for paths in layers), default=0)
    original = sizes.stored * outer + max(sizes.stored * layer + inside, logits)
    rounding = sizes.stored * max(layer, sizes.largest(sizes.paths("")))  # as stock mlx-lm would
    comparing = (
        2 * logits + 8 * 4 * rows_compared(layout.vocabulary, sizes.window) * layout.vocabulary
    )
    rounded = sizes.packed * outer + logits + max(rounding + inside, _copies(1, 3) * logits)
    return max(original, rounded, comparing)


def _refitting(sizes: Sizes, paths: list[str]) -> float:
    """These linears of one decoder layer. It runs with its rounded and its exact weights."""
    layout, outer = sizes.job.source.layout, sizes.weights(sizes.paths(""))
    stream = 2 * sizes.tokens * sizes.job.ranks.size * layout.width * sizes.computed
    hessian = 4 * max(sizes.shape(path)[-1] for path in paths) ** 2
    layer = sizes.weights(sizes.paths(layout.stage_of(paths[0])))
    held = sizes.packed * (outer + layer) + sizes.computed * sizes.weights(paths)
    solving = 2 * stream + 6 * hessian + 3 * 4 * sizes.largest(paths)
    return max((sizes.stored + sizes.packed) * outer + stream, held + max(solving, 4 * stream))


def _refining(sizes: Sizes) -> float:
    source, refitted = sizes.job.original, set(refitted_paths(sizes.job))
    layers = ([p for p in sizes.paths(s) if p in refitted] for s in source.layout.decoder_layers)
    refitting = max((_refitting(sizes, paths) for paths in layers if paths), default=0)
    # The refitted tensors stay beside the written model, until they are chosen or dropped.
    models = sizes.packed * (source.parameters + sizes.weights(list(refitted)))
    original = sampling.sampler_bytes(source) if sampling.held_whole(source) else 0
    # Each trained value has an offset, a gradient, Adam's two moments, and its moved copy.
    inside = [path for path in source.layout.shapes if source.layout.stage_of(path)]
    training = 5 * trained_size(sizes.job) + _through_logits(sizes, sizes.window)
    training += _backward_pass(sizes, inside, sizes.window)
    training *= sizes.job.calibration.refines
    return max(refitting, models + max(original + training, _verifying(sizes)))


def memory_by_step(job: Job) -> dict[str, int]:
    """Bytes above those of an idle process, for each step that the job has, in their order."""
    sizes = sizes_of(job)
    steps = {
        "reading": _reading(sizes),
        "sampling": _sampling(sizes) if job.calibration.text is None else None,
        "measuring": _measuring(sizes) if job.differentiated_windows else None,
        "decoder layers": _solving_layers(sizes, sizes.tokens),
        "embeddings": _solving(sizes, "", sizes.tokens),
        "refining": _refining(sizes) if job.refits else None,
        "verifying": _verifying(sizes),
    }
    needed = {name: size for name, size in steps.items() if size is not None}
    return {name: int(size + min(size / 4, RECYCLED_BYTES)) for name, size in needed.items()}
