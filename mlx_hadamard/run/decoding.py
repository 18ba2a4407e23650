"""Texts in the making, and the step that gives each text of a batch its next token."""

import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from ..cache.installing import leaves
from ..errors import InputError
from .sampling import Choice, Sampler

Cache = list[Any]
_TIDY_EVERY = 256  # steps
_FREE_PADDING = 8192  # tokens


class Token(NamedTuple):
    id: int
    score: float  # as in `Choice`
    alternatives: list[tuple[int, float]]  # the likeliest first
    finish_reason: str | None


@dataclass(eq=False, kw_only=True)
class Text:
    tokens: list[int]  # the prompt, and the answer so far
    cache: Cache  # empty while a decoder has it
    held: int  # how many of the tokens are in the cache
    longest: float  # the length at which it ends
    end_tokens: Collection[int]
    sampler: Sampler
    num_draft_tokens: int
    from_draft: int = 0

    def add(self, choice: Choice) -> Token:
        token, score = int(choice.token.item()), float(choice.score.item())  # type: ignore[arg-type]
        self.tokens.append(token)
        full = len(self.tokens) >= self.longest
        finish = "stop" if token in self.end_tokens else "length" if full else None
        pairs: Any = zip(*(x.tolist() for x in choice.alternatives), strict=True)
        return Token(token, score, sorted(pairs, key=lambda pair: -pair[1]), finish)


def check_finite(token: Token) -> None:
    if not math.isfinite(token.score):
        raise InputError(
            "The model's logits are not finite. If it is in float16, convert it with "
            "--dtype bfloat16."
        )


class Decoder(Protocol):
    """Continues texts whose caches hold all but their last token."""

    texts: list[Text]

    def step(self) -> list[tuple[Text, Token]]:
        """At least one more token of each text. A text that has finished must then be released."""

    def release(self, leaving: Collection[Text]) -> None:
        """Give these texts their caches back, and go on without them."""


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How far two sequences agree from their start."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def trimmable(cache: Cache) -> bool:
    """mlx-lm's chunked cache says that it is, even after it has dropped its first tokens."""
    return all(x.is_trimmable() and not getattr(x, "start_position", 0) for x in leaves(cache))


def compute(cache: Cache) -> None:
    mx.eval([layer.state for layer in cache])


def _extracted(cache: Cache, index: int) -> Cache:
    own = [layer.extract(index) for layer in cache]
    for layer in leaves(own):
        if isinstance(layer, ArraysCache):  # its slices would keep the whole batch's states alive
            layer.cache = list(map(mx.contiguous, layer.cache))
    compute(own)
    return own


class Batch:
    """A decoder that starts each step before it waits for the last, so that the device never idles.

    A text that is alone keeps its plain cache, which a back end can decode faster.
    """

    def __init__(self, model: nn.Module, text: Text) -> None:
        self.texts, self._model, self._steps = [text], model, 0
        self._cache, text.cache = text.cache, []
        logits = model(mx.array([text.tokens[-1:]]), cache=self._cache)
        self._choices = [text.sampler.choose(logits[0, -1], text.tokens, [])]
        mx.async_eval(self._choices)

    def _joinable(self) -> Cache:
        return self._cache if len(self.texts) > 1 else [c.merge([c]) for c in self._cache]

    def fits(self, text: Text) -> bool:
        """Rows are padded to the longest, so one long text would multiply the memory of many."""
        lengths = [len(each.tokens) for each in (*self.texts, text)]
        return max(lengths) * len(lengths) <= 2 * sum(lengths) + _FREE_PADDING

    def absorb(self, other: "Batch") -> None:
        self._cache = self._joinable()
        for ours, theirs in zip(self._cache, other._joinable(), strict=True):
            ours.extend(theirs)
        self.texts += other.texts
        self._choices += other._choices

    def step(self) -> list[tuple[Text, Token]]:
        rows = list(zip(self.texts, self._choices, strict=True))
        inputs = mx.stack([choice.token for choice in self._choices])
        logits = self._model(inputs, cache=self._cache)
        self._choices = [
            text.sampler.choose(logits[index, -1], text.tokens, [choice.token])
            for index, (text, choice) in enumerate(rows)
        ]
        mx.async_eval(self._choices)
        self._steps += 1
        if self._steps % _TIDY_EVERY == 0:
            compute(self._cache)  # an offset that no layer reads is an ever longer lazy sum
            mx.clear_cache()
        return [(text, text.add(choice)) for text, choice in rows]

    def release(self, leaving: Collection[Text]) -> None:
        kept = [index for index, text in enumerate(self.texts) if text not in leaving]
        for index, text in enumerate(self.texts):
            if text in leaving:
                text.cache = _extracted(self._cache, index) if len(self.texts) > 1 else self._cache
                text.held = len(text.tokens)
        if not kept:
            self._cache = []
        elif len(kept) == 1 < len(self.texts):
            self._cache = _extracted(self._cache, kept[0])
        elif len(kept) < len(self.texts):
            for layer in self._cache:
                layer.filter(kept)
        self.texts = [self.texts[index] for index in kept]
        self._choices = [self._choices[index] for index in kept]
