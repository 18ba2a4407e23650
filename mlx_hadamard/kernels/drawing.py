"""Draws one token from a row of logits. The filters are mlx-lm's, in its order.

Each token gets noise of its own, and the largest sum wins (Gumbel's trick). So two models that draw
with one seed mostly agree, which is what lets a draft's token stand. `mx.random.categorical` walks
along the cumulative sum, where any earlier difference moves the result.
"""

import math
from typing import NamedTuple

import mlx.core as mx


class Drawing(NamedTuple):
    temperature: float = 0.0  # 0 takes the likeliest token
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.0
    spared: tuple[int, ...] = ()  # XTC never excludes these tokens


def likeliest(x: mx.array, count: int) -> mx.array:
    return mx.argpartition(-x, min(count, x.size) - 1)[:count]


def _kept(x: mx.array, how: Drawing, key: mx.array) -> mx.array:
    """The log-probabilities `x`, with minus infinity for each token that a filter drops."""
    if how.top_p < 1:
        falling = -mx.sort(-x)
        before = mx.cumsum(mx.exp(falling), inclusive=False)
        x = mx.where(x < falling[mx.maximum((before < how.top_p).sum(), 1) - 1], -mx.inf, x)
    if how.min_p:
        x = mx.where(x < x.max() + math.log(how.min_p), -mx.inf, x)
    if how.xtc_probability:
        shares = mx.softmax(x)
        excluded = shares > mx.where(shares > how.xtc_threshold, shares, mx.inf).min()
        if spared := [token for token in how.spared if token < x.size]:
            excluded[mx.array(spared)] = False
        chance = mx.random.uniform(key=mx.random.split(key)[1])
        x = mx.where(excluded & (chance < how.xtc_probability), -mx.inf, x)
    if 0 < how.top_k < x.size:
        best = likeliest(x, how.top_k)
        x = mx.put_along_axis(mx.full(x.shape, -mx.inf), best, x[best], 0)
    return x


def draw(logits: mx.array, how: Drawing, seed: int) -> tuple[mx.array, mx.array]:
    """The token, (1,), and the largest logit. Where that is not finite, the token means nothing."""
    if not how.temperature:
        return logits.argmax(keepdims=True), logits.max()
    x, key = logits.astype(mx.float32), mx.random.key(seed)
    scaled = _kept(x - mx.logsumexp(x), how, key) / how.temperature
    return (scaled + mx.random.gumbel(x.shape, key=key)).argmax(keepdims=True), logits.max()
