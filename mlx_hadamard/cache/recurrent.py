"""A delta net's state, in mlx-lm's `ArraysCache`: the latest few inputs, and a matrix a head.

A step never writes to either in place. Each function also takes None, for a pass without a cache.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..kernels import DeltaRule


def mask(cache: Any, x: mx.array) -> mx.array | None:
    """(batch, length), if any of the tokens `x` may be padding."""
    return None if cache is None else cache.make_mask(x.shape[1])


def lengths(cache: Any) -> mx.array | None:
    """What is left of each prompt, in a batch that is padded on the right."""
    return None if cache is None else cache.lengths


def states(cache: Any, rule: DeltaRule, x: mx.array) -> Sequence[mx.array]:
    if cache is not None and not cache.empty():
        return cache.cache
    (channels, taps, _), heads = rule.taps.shape, len(rule.log_rates)
    shape = len(x), heads, rule.norm.gain.size, rule.key_size
    return mx.zeros((len(x), taps - 1, channels), x.dtype), mx.zeros(shape)


def commit(cache: Any, after: Sequence[mx.array], count: int) -> None:
    """The states after `count` more tokens."""
    if cache is not None:
        cache.cache[:] = after
        cache.advance(count)
