"""Sequences in the making, and the step that gives each sequence of a batch its next token."""

import math
import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from ..cache.rewinding import Cache, leaves
from ..errors import InputError
from .sampling import Choice, Sampler

_TIDY_EVERY = 256  # steps
_FREE_PADDING = 8192  # tokens


class Token(NamedTuple):
    id: int
    score: float  # as in `Choice`
    alternatives: list[tuple[int, float]]  # the likeliest first
    finish_reason: str | None


@dataclass(eq=False, kw_only=True)
class Sequence:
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
    """Continues sequences whose caches hold all but their last token."""

    sequences: list[Sequence]

    def step(self) -> list[tuple[Sequence, Token]]:
        """At least one more token of each sequence. One that has finished must then be released."""

    def release(self, leaving: Collection[Sequence]) -> None:
        """Give these sequences their caches back, and go on without them."""


def shared_length(first: Iterable[Any], second: Iterable[Any]) -> int:
    """How far two sequences agree from their start."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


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

    A sequence that is alone keeps its plain cache, which a back end can decode faster.
    """

    def __init__(self, model: nn.Module, sequence: Sequence) -> None:
        self.sequences, self._model, self._steps = [sequence], model, 0
        self._cache, sequence.cache = sequence.cache, []
        logits = model(mx.array([sequence.tokens[-1:]]), cache=self._cache)
        self._choices = [sequence.sampler.choose(logits[0, -1], sequence.tokens, [])]
        mx.async_eval(self._choices)

    def _joinable(self) -> Cache:
        return self._cache if len(self.sequences) > 1 else [c.merge([c]) for c in self._cache]

    def fits(self, sequence: Sequence) -> bool:
        """Rows are padded to the longest, so a long one would multiply the memory of many."""
        lengths = [len(each.tokens) for each in (*self.sequences, sequence)]
        return max(lengths) * len(lengths) <= 2 * sum(lengths) + _FREE_PADDING

    def absorb(self, other: "Batch") -> None:
        self._cache = self._joinable()
        for ours, theirs in zip(self._cache, other._joinable(), strict=True):
            ours.extend(theirs)
        self.sequences += other.sequences
        self._choices += other._choices

    def step(self) -> list[tuple[Sequence, Token]]:
        rows = list(zip(self.sequences, self._choices, strict=True))
        inputs = mx.stack([choice.token for choice in self._choices])
        logits = self._model(inputs, cache=self._cache)
        self._choices = [
            sequence.sampler.choose(logits[index, -1], sequence.tokens, [choice.token])
            for index, (sequence, choice) in enumerate(rows)
        ]
        mx.async_eval(self._choices)
        self._steps += 1
        if self._steps % _TIDY_EVERY == 0:
            compute(self._cache)  # an offset that no layer reads is an ever longer lazy sum
            mx.clear_cache()
        return [(sequence, sequence.add(choice)) for sequence, choice in rows]

    def release(self, leaving: Collection[Sequence]) -> None:
        kept = [index for index, sequence in enumerate(self.sequences) if sequence not in leaving]
        for index, sequence in enumerate(self.sequences):
            if sequence in leaving:
                sequence.cache = (
                    _extracted(self._cache, index) if len(self.sequences) > 1 else self._cache
                )
                sequence.held = len(sequence.tokens)
        if not kept:
            self._cache = []
        elif len(kept) == 1 < len(self.sequences):
            self._cache = _extracted(self._cache, kept[0])
        elif len(kept) < len(self.sequences):
            for layer in self._cache:
                layer.filter(kept)
        self.sequences = [self.sequences[index] for index in kept]
        self._choices = [self._choices[index] for index in kept]
