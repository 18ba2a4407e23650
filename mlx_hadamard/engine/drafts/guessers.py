"""Guesses tokens without a second model: from the text so far, or by the model's own MTP heads."""

import statistics
from collections import deque
from typing import Any, Protocol

import mlx.core as mx
import mlx.nn as nn

from ...checkpoint.mtp import Heads
from ...models.compiling import language_model, program_of
from ...program import interpreter
from ..sampling import Sampler

MOST_GUESSES = 7  # by default. With the token before them, they make a step of 8
_MATCHED = 3  # tokens that must repeat before more are expected to
_MOST_UNREAD = 2048  # hidden states that wait for the heads
_ALLOWANCE, _MOST_SAVED = 0.01, 8  # in plain steps


class Guesser(Protocol):
    """Of one sequence."""

    def observe(self, count: int) -> None:
        """The model has just run, and the first `count` of the tokens that it read stay."""

    def forget(self) -> None:
        """The model will read tokens unobserved."""

    def guess(self, known: list[int], coming: mx.array, count: int) -> list[mx.array]:
        """Up to `count` tokens after `coming`, which follows `known` and may still be lazy."""


class Thrift:
    """Stops guessing while it does not pay.

    A step with guesses earns the time of the plain steps that it replaces, less its own. In debt,
    guessing waits until plain steps have paid that off, at a hundredth of their time each.
    """

    def __init__(self) -> None:
        self.count = 2  # how many to guess next
        self._plain: deque[float] = deque(maxlen=9)
        self._balance = 0.0

    @property
    def allows(self) -> bool:
        return len(self._plain) >= 3 and self._balance >= 0

    def record(self, seconds: float, guessed: int, right: int) -> None:
        if not guessed:
            self._plain.append(seconds)
            self._balance = min(self._balance + _ALLOWANCE, max(self._balance, 1))
            return
        earned = 1 + right - seconds / statistics.median(self._plain)
        self._balance = min(self._balance + earned, _MOST_SAVED)
        self.count = 2 * guessed if right == guessed else max(right + 1, guessed // 2)


class Lookup:
    """Expects that what followed the last few tokens before will follow them again.

    After "Prompt Lookup Decoding" (Saxena, 2023).
    """

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # where each run of tokens last ended
        self._indexed = _MATCHED

    def observe(self, count: int) -> None:
        """It needs only the tokens."""

    def forget(self) -> None:
        """Likewise."""

    def guess(self, known: list[int], coming: mx.array, count: int) -> list[mx.array]:
        for place in range(self._indexed, len(known)):
            self._ends[tuple(known[place - _MATCHED : place])] = place
        self._indexed = max(self._indexed, len(known))
        end = self._ends.get(tuple(known[-_MATCHED:]))
        if end is None or coming.item() != known[end]:
            return []
        period = len(known) - end  # a short one repeats
        places = (end + ahead % period for ahead in range(1, count + 1))
        return [mx.array([known[place]], mx.uint32) for place in places]


class ByHeads:
    """The heads attend to the tokens that the model has read since the sequence was last alone."""

    def __init__(self, model: nn.Module, heads: Heads, sampler: Sampler) -> None:
        self._model, self._heads, self._sampler = model, heads, sampler
        self.forget()

    def forget(self) -> None:
        self._cache: list[Any] = self._heads.make_cache()
        self._unread: deque[mx.array] = deque()
        self._count = 0

    def observe(self, count: int) -> None:
        if (hidden := language_model(self._model).compiled.take_hidden()) is None:
            return self.forget()
        self._unread.append(hidden[:, :count])
        self._count += count
        while self._count - self._unread[0].shape[1] >= _MOST_UNREAD:
            self._count -= self._unread.popleft().shape[1]
        return mx.async_eval(self._unread[-1])

    def guess(self, known: list[int], coming: mx.array, count: int) -> list[mx.array]:
        if not self._count or (program := program_of(self._model)) is None:
            return []
        following = mx.array(known[len(known) - self._count + 1 :], mx.uint32)
        tokens, hidden = mx.concatenate([following, coming]), mx.concatenate([*self._unread], 1)
        self._unread, self._count, guesses = deque(), 0, [coming]
        for _ in range(count):
            embedded = program.embedding.table(tokens[None])
            hidden = self._heads(embedded, hidden, self._cache)[:, -1:]
            logits = interpreter.capped(program.head, program.head.product(hidden))[0, 0]
            guesses.append(tokens := self._sampler.choose(logits, known, guesses).token)
        for layer in self._cache:
            layer.trim(count - 1)  # all but the first came from the heads' own states
        return guesses[1:]
