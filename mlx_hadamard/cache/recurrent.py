"""A delta net's state, in mlx-lm's `ArraysCache`: the latest few inputs, and a matrix a head.

A step never writes to either in place. Each function also takes None, for a pass without a cache.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from .. import kernels
from ..kernels import DeltaRule


class _Step(NamedTuple):
    rule: DeltaRule
    projected: Sequence[mx.array]
    state: weakref.ref[mx.array]  # that it led to


_steps: weakref.WeakKeyDictionary[Any, _Step] = weakref.WeakKeyDictionary()  # each cache's last


def mask(cache: Any, x: mx.array) -> mx.array | None:
    """(batch, length), if any of the tokens `x` may be padding."""
    return None if cache is None else cache.make_mask(x.shape[1])


def lengths(cache: Any) -> mx.array | None:
    """What is left of each prompt, in a batch that is padded on the right."""
    return None if cache is None else cache.lengths


def is_padded(cache: Any, mask: object) -> bool:
    return mask is not None or lengths(cache) is not None


def states(cache: Any, rule: DeltaRule, x: mx.array) -> Sequence[mx.array]:
    if cache is not None and not cache.empty():
        return cache.cache
    recent, state = rule.state_shapes(len(x))
    return mx.zeros(recent, x.dtype), mx.zeros(state)


def commit(cache: Any, after: Sequence[mx.array], count: int) -> None:
    """The states after `count` more tokens."""
    if cache is not None:
        cache.cache[:] = after
        cache.advance(count)


def commit_step(
    cache: Any, after: Sequence[mx.array], rule: DeltaRule, projected: Sequence[mx.array]
) -> None:
    """`commit`, without padding. A decoding step of several tokens can then be redone in part."""
    commit(cache, after, count := projected[0].shape[1])
    if cache is not None and 1 < count <= kernels.MOST_STEP_TOKENS:
        _steps[cache] = _Step(rule, projected, weakref.ref(after[1]))


def last_step(cache: Any) -> int:
    """The number of tokens that `redo` knows."""
    step = _steps.get(cache)
    return step.projected[0].shape[1] if step and step.state() is cache.cache[1] else 0


def redo(cache: Any, earlier: Any, count: int) -> None:
    """Give a copy from before the cache's last step the first tokens of that, without weights."""
    rule, projected, _ = _steps.pop(cache)
    first = [x[:, :count] for x in projected]
    _, *after = kernels.delta_rule(rule, *states(earlier, rule, first[0]), *first)
    commit(earlier, after, count)
