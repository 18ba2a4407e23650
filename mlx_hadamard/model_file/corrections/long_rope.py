"""Keeps a cache valid where LongRoPE changes from its short factors to its long ones.

The factors depend on the length of the whole text, so at that length every cached key is out of
date. As in transformers' `generate`, the text so far is then read again. For that, the first
layer's cache also keeps each row's tokens.
"""

import functools
import math
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache

from ..layers import extend
from ..stock import Config
from .rope import ExactRope, long_rows, ropes_of


class _TextSoFar(NamedTuple):
    pieces: tuple[mx.array, ...] = ()  # its tokens, up to the change of factors
    length: int = 0
    long: bool = False  # which factors its cached keys have

    def tokens(self) -> mx.array:
        return mx.concatenate(list(self.pieces))[: self.length]

    def without_last(self, count: int) -> "_TextSoFar":
        if count >= self.length:
            return _TextSoFar()
        return _TextSoFar((self.tokens()[: self.length - count],), self.length - count, self.long)


def _leaves(cache: list[Any]) -> list[Any]:
    return [leaf for each in cache for leaf in getattr(each, "caches", [each])]


def _joined(caches: list[Any]) -> list[_TextSoFar]:
    each = [getattr(cache, "texts", []) for cache in caches]
    return [text for texts in each for text in texts] if all(each) else []


@functools.cache
def _with_tokens(plain: Any) -> type:
    class KeepsTokens(plain):
        texts: list[_TextSoFar] = []  # by row. Empty once the tokens of any row are unknown.
        unread: list[int] | None = None  # what is left of each row in a padded prefill
        batched = False

        @classmethod
        def merge(cls, caches: list[Any]) -> Any:
            return _keeping(plain.merge(caches), _joined(caches), batched=True)

        def extend(self, other: Any) -> None:
            self.texts = _joined([self, other])
            super().extend(other)

        def filter(self, rows: list[int]) -> None:
            self.texts = [self.texts[row] for row in rows] if self.texts else []
            super().filter(rows)

        def extract(self, row: int) -> Any:
            return _keeping(super().extract(row), self.texts[row : row + 1])

        def to_quantized(self, *args: Any, **kwargs: Any) -> Any:
            return _keeping(super().to_quantized(*args, **kwargs), self.texts, self.batched)

        def prepare(self, **padding: Any) -> None:
            self.unread = padding.get("lengths")
            self.texts = [] if padding.get("left_padding") else self.texts
            super().prepare(**padding)

        def finalize(self) -> None:
            self.unread = None
            super().finalize()

        def trim(self, count: int) -> int:
            count = super().trim(count)
            self.texts = [text.without_last(count) for text in self.texts]
            return count

    # mlx-lm tells what a cache can do by its methods, and saves it under the name of its class.
    for name in "merge", "to_quantized":
        if not hasattr(plain, name):
            delattr(KeepsTokens, name)
    KeepsTokens.__name__ = plain.__name__
    return KeepsTokens


def _keeping(cache: Any, texts: list[_TextSoFar], batched: bool = False) -> Any:
    if not hasattr(cache, "texts"):
        cache.__class__ = _with_tokens(type(cache))  # type: ignore[arg-type]
    cache.texts, cache.batched = texts, batched
    return cache


class RereadsText(nn.Module):
    """Mixin for a whole model."""

    long_rope: ExactRope

    def make_cache(self) -> list[Any]:
        own = getattr(super(), "make_cache", None)
        first, *rest = own() if own else [KVCache() for _ in self.layers]
        return [_keeping(first, [_TextSoFar()]), *rest]

    def _read(self, inputs: mx.array, cache: Any, long: list[bool], **kwargs: Any) -> mx.array:
        token = long_rows.set(long)
        try:
            return super().__call__(inputs, cache=cache, **kwargs)
        finally:
            long_rows.reset(token)

    def _refusal(self, which: str) -> ValueError:
        limit = self.long_rope.trained
        return ValueError(
            f"A text passes LongRoPE's original_max_position_embeddings of {limit}, "
            f"where it must be read again, and {which} cannot be. Run it alone, on a new cache."
        )

    def _read_all_again(self, cache: list[Any]) -> None:
        """Give a plain cache's keys the other factors. Its rows all have one length."""
        texts = cache[0].texts
        tokens, long = mx.stack([text.tokens() for text in texts]), [not texts[0].long]
        if all(each.is_trimmable() for each in cache):
            for each in cache:
                each.trim(texts[0].length)
            self._read(tokens, cache, long)
        else:
            self._read(tokens, fresh := self.make_cache(), long)
            for each, new in zip(cache, fresh, strict=True):
                vars(each).update(vars(new))

    def _read_row_again(self, cache: list[Any], row: int, text: _TextSoFar) -> None:
        """The same for one row of a batch's cache."""
        if any(getattr(each, "lengths", None) is not None for each in _leaves(cache)):
            raise self._refusal("a padded batch with recurrent layers")
        rows, fresh = len(cache[0].texts), self.make_cache()
        self._read(text.tokens()[None], fresh, [not text.long])
        for each, new in zip(cache, fresh, strict=True):
            each.extend(new.merge([new]))
            each.filter([rows if at == row else at for at in range(rows)])

    def _without_tokens(self, inputs: mx.array, cache: list[Any], **kwargs: Any) -> mx.array:
        offsets = mx.array(next(x.offset for x in _leaves(cache) if hasattr(x, "offset")))
        room = self.long_rope.trained - offsets
        if mx.any((room >= 0) & (room < inputs.shape[1])):
            raise self._refusal("a cache that was loaded from a file or padded by hand")
        return super().__call__(inputs, cache=cache, **kwargs)

    def __call__(self, inputs: mx.array, cache: Any = None, **kwargs: Any) -> mx.array:
        if not cache or cache[0] is None:
            return super().__call__(inputs, cache=cache, **kwargs)
        first, (rows, count) = cache[0], inputs.shape
        if isinstance(offset := getattr(first, "offset", None), int) and offset == 0:
            _keeping(first, [_TextSoFar()] * rows)
        if len(getattr(first, "texts", ())) != rows:
            return self._without_tokens(inputs, cache, **kwargs)
        texts, stale = [], {}
        for row, text in enumerate(first.texts):
            own = count if first.unread is None else min(max(first.unread[row], 0), count)
            pieces = (inputs[row, :own],) if text.length <= self.long_rope.trained else ()
            long = text.length + own > self.long_rope.trained
            texts.append(_TextSoFar(text.pieces + pieces, text.length + own, long))
            if text.length and long != text.long:
                stale[row] = text
        if first.batched:
            for row, text in stale.items():
                self._read_row_again(cache, row, text)
        elif stale:
            self._read_all_again(cache)
        first.texts, first.unread = texts, first.unread and [n - count for n in first.unread]
        return self._read(inputs, cache, [text.long for text in texts], **kwargs)


def correct_long_rope(model: nn.Module, config: Config) -> set[str]:
    ropes = (x for x in ropes_of(model) if isinstance(x, ExactRope) and x.kind == "longrope")
    if (rope := next((x for x in ropes if x.steady_up_to < math.inf), None)) is None:
        return set()
    extend(model, RereadsText)
    model.long_rope = rope
    return {"rope_parameters"}
