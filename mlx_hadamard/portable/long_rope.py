"""Keeps a cache valid where LongRoPE changes from its short factors to its long ones.

The factors depend on the length of the whole text, so at that length every cached key is out of
date. As in transformers' `generate`, the text so far is then read again.
"""

import warnings
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .rope import ExactRope


class _TextSoFar:
    """The tokens of a cache, up to the change of factors. It travels as an attribute of it."""

    def __init__(self) -> None:
        self.pieces: list[mx.array] = []  # each (batch, length)
        self.count, self.long = 0, False

    def first(self, count: int) -> mx.array:
        return mx.concatenate(self.pieces, axis=1)[:, :count]

    def put(self, offset: int, tokens: mx.array) -> None:
        if offset < self.count:  # the cache was trimmed
            self.pieces = [self.first(offset)]
        self.pieces.append(tokens)
        self.count = offset + tokens.shape[1]


def _turn_cached_keys(rope: ExactRope, caches: list[Any], count: int) -> None:
    """For caches whose tokens are unknown, as in a batch: give the keys the long factors."""
    offsets, first = mx.array(caches[0].offset).reshape(-1), caches[0]
    width = first.offset if isinstance(first.offset, int) else first.size()
    crossing = (offsets <= rope.trained) & (offsets + count > rope.trained)
    if width + count <= rope.trained or not crossing.any():
        return
    warnings.warn(
        f"A text passes LongRoPE's original_max_position_embeddings of {rope.trained} in a batch "
        "or a restored cache, which cannot be read again. From here on its logits are "
        "approximate, and so are those of a shorter text that reuses its cache.",
        stacklevel=1,
    )
    short, long = rope.frequencies(1), rope.frequencies(rope.trained + 1)
    periods = rope.periods([b - a for a, b in zip(short, long, strict=True)])
    for cache in caches:
        if isinstance(keys := getattr(cache, "keys", None), mx.array):
            turned = rope.turned(keys, offsets - width, periods)  # padding has negative positions
            cache.keys = mx.where(crossing[:, None, None, None], turned, keys)


class RereadsText(nn.Module):
    """Mixin for a whole model with LongRoPE."""

    long_rope: ExactRope

    def __call__(self, inputs: mx.array, cache: Any = None, **kwargs: Any) -> mx.array:
        if not cache or not hasattr(cache[0], "offset"):
            return super().__call__(inputs, cache=cache, **kwargs)
        offset, count, limit = cache[0].offset, inputs.shape[1], self.long_rope.trained
        if isinstance(offset, int) and offset == 0:
            cache[0].text_so_far = _TextSoFar()
        text = getattr(cache[0], "text_so_far", None)
        if text is None or not all(each.is_trimmable() for each in cache):
            _turn_cached_keys(self.long_rope, cache, count)
        elif offset <= limit:
            was_long, text.long = text.long, offset + count > limit
            text.put(offset, inputs)
            if offset and was_long != text.long:
                for each in cache:
                    each.trim(offset)
                return super().__call__(text.first(text.count), cache=cache, **kwargs)[:, offset:]
        return super().__call__(inputs, cache=cache, **kwargs)
