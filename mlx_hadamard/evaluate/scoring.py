"""Scores windows of tokens under a model, and against a reference model."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from .. import kernels
from ..errors import InputError
from ..kvcache.cache import packing_points
from ..kvcache.installing import PackedCaches
from ..progress import Progress
from ..ranks import ONE_RANK, Ranks

# A longer window is read in pieces through a cache, which bounds the logits held at once.
_PIECE = 2048


@dataclass(frozen=True)
class Score:
    """What `perplexity` measured. The last three are None without a reference model."""

    perplexity: float
    stderr: float
    tokens: int
    context: int
    tokens_per_second: float
    reference_perplexity: float | None = None
    kl: float | None = None
    top1_agreement: float | None = None


def logits_of(model: nn.Module, inputs: np.ndarray) -> Iterator[mx.array]:
    packed = isinstance(getattr(model, "make_cache", None), PackedCaches)
    cache = make_prompt_cache(model) if packed or len(inputs) > _PIECE else None
    for start in range(0, len(inputs), _PIECE):
        piece, logits = inputs[start : start + _PIECE], []
        for run in np.split(piece, packing_points(start, len(piece)) if packed else []):
            logits.append(model(mx.array(run[None]), cache=cache)[0])
            mx.async_eval(logits[-1])
        yield mx.concatenate(logits)


def _per_token(values: mx.array) -> np.ndarray:
    return np.array(values.astype(mx.float32), np.float64)


def _perplexity(mean_loss: float) -> float:
    if not math.isfinite(mean_loss):
        raise InputError(
            "The model's logits are not finite. If it runs in float16, it overflows: "
            "convert it with --dtype bfloat16."
        )
    return math.exp(min(mean_loss, 709))


def score(
    model: nn.Module,
    windows: np.ndarray,
    reference: nn.Module | None,
    progress: Progress,
    ranks: Ranks = ONE_RANK,
) -> Score:
    """Score every token of each window but the first."""
    loss = squares = reference_loss = kl = agreed = seconds = 0.0
    own = windows[ranks.share(len(windows))]
    progress("Scoring", 0, len(own))
    for done, window in enumerate(own, 1):
        pieces = logits_of(model, window[:-1])
        reference_pieces = None if reference is None else logits_of(reference, window[:-1])
        for start in range(1, len(window), _PIECE):
            targets = mx.array(window[start : start + _PIECE])
            began = time.perf_counter()
            logits = next(pieces)
            losses = _per_token(kernels.cross_entropy(logits, targets))
            seconds += time.perf_counter() - began
            loss, squares = loss + losses.sum(), squares + np.square(losses).sum()
            if reference_pieces is None:
                continue
            original = next(reference_pieces)
            if original.shape != logits.shape:
                raise InputError(
                    f"The reference has a vocabulary of {original.shape[-1]} tokens, and the "
                    f"model one of {logits.shape[-1]}. Give the model that it was made from."
                )
            reference_loss += _per_token(kernels.cross_entropy(original, targets)).sum()
            divergences, agreements = kernels.divergence(original, logits)
            kl, agreed = kl + _per_token(divergences).sum(), agreed + _per_token(agreements).sum()
        progress("Scoring", done, len(own))

    sums = np.array([[loss, squares, reference_loss, kl, agreed, seconds]])
    by_rank = np.array(ranks.joined(mx.array(sums.view(np.uint32)))).view(np.float64)
    loss, squares, reference_loss, kl, agreed, _ = by_rank.sum(axis=0).tolist()
    tokens, seconds = windows[:, 1:].size, float(by_rank[:, -1].max())
    perplexity = _perplexity(loss / tokens)
    variance = max(squares - loss * loss / tokens, 0) / max(tokens - 1, 1)
    alone = Score(
        perplexity=perplexity,
        stderr=perplexity * math.sqrt(variance / tokens),
        tokens=tokens,
        context=windows.shape[1],
        tokens_per_second=tokens / seconds,
    )
    if reference is None:
        return alone
    return replace(
        alone,
        reference_perplexity=_perplexity(reference_loss / tokens),
        kl=float(kl / tokens),
        top1_agreement=float(agreed / tokens),
    )
