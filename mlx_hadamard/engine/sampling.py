"""Chooses the next token.

mlx-lm's samplers draw on one global random state, and are compiled anew for each value of a
setting. Here the noise depends only on the seed and the token's position, so a seed gives the same
text alone, in a batch and with a draft model.
"""

import math
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.sample_utils import make_logits_processors

from .. import kernels
from ..errors import InputError
from .filters import Grammar

MOST_DRAFT_TOKENS = 64
LARGEST = 1e6  # of a bias or a penalty, so that the logits stay finite
_COLDEST = 1e-6  # below this temperature, the likeliest token is taken
_STRIDE = 0x9E3779B97F4A7C15  # odd and large, so that neighbouring seeds share no key


class Penalty(NamedTuple):
    size: float = 0.0
    context: int = 20  # the latest tokens that count, or 0 for all


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temp: float = 0.0
    top_p: float = 1.0
    seed: int | None = None
    top_k: int = 0
    min_p: float = 0.0
    num_draft_tokens: int | None = None  # at most. None leaves it to the kind of draft
    repetition: Penalty = Penalty()
    # Only a request to the server sets the rest.
    grammar: Grammar | None = None
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence: Penalty = Penalty()
    frequency: Penalty = Penalty()
    logprobs: int | None = None  # report each token's, and those of this many alternatives

    def __post_init__(self) -> None:
        if self.max_tokens < 1 and self.max_tokens != -1:
            raise InputError(f"--max-tokens must be positive, or -1, not {self.max_tokens}.")
        if not 0 <= self.temp < math.inf:
            raise InputError(f"--temp must be 0 or more, not {self.temp}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise InputError(f"--seed must be from 0 to 2**64 - 1, not {self.seed}.")
        if self.top_k < 0:
            raise InputError(f"--top-k must be 0 or more, not {self.top_k}.")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"--min-p must be from 0 to 1, not {self.min_p}.")
        if not 0 <= (count := self.num_draft_tokens or 0) <= MOST_DRAFT_TOKENS:
            raise InputError(
                f"--num-draft-tokens must be from 0 to {MOST_DRAFT_TOKENS}, not {count}."
            )
        if (size := self.repetition.size) and not 1 / LARGEST <= size <= LARGEST:
            raise InputError(
                f"--repetition-penalty must be from {1 / LARGEST:g} to {LARGEST:g}, not {size}."
            )


def stated_sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Sampling` that a model's makers have set, as transformers reads them."""
    numbers = {k: x for k, x in generation_config.items() if type(x) in (int, float)}
    found: dict[str, Any] = {}
    if generation_config.get("do_sample"):
        found = {name: numbers[name] for name in ("top_p", "top_k", "min_p") if name in numbers}
        found |= {"temp": numbers.get("temperature", 1.0), "top_k": max(found.get("top_k", 0), 0)}
    if (size := numbers.get("repetition_penalty", 1)) != 1:
        found["repetition"] = Penalty(size, context=0)
    try:
        Sampling(**found)
    except InputError as error:
        raise InputError(f"generation_config.json has a setting that is wrong: {error}") from None
    return found


class Choice(NamedTuple):
    """A token that may still be being computed."""

    token: mx.array  # (1,)
    score: mx.array  # its log-probability if that was asked for. Finite unless the model failed
    alternatives: tuple[mx.array, ...] = ()  # the likeliest tokens, and their log-probabilities


class Sampler:
    def __init__(self, sampling: Sampling, spared: Collection[int] = (), start: int = 0) -> None:
        """XTC never excludes the `spared` tokens. The answer begins after `start` tokens."""
        self._filter = sampling.grammar.filter(start) if sampling.grammar else None
        self._sampling = sampling
        self._drawing = kernels.Drawing(
            temperature=min(sampling.temp, 1 / _COLDEST) * (sampling.temp >= _COLDEST),
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            top_k=sampling.top_k,
            xtc_probability=sampling.xtc_probability,
            xtc_threshold=sampling.xtc_threshold,
            spared=tuple(spared),
        )
        self._seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        penalties = sampling.repetition, sampling.presence, sampling.frequency
        settings = [number for penalty in penalties for number in penalty]
        self._processors = make_logits_processors(dict(sampling.logit_bias), *settings)
        self._context = max((each.context or 2**31 for each in penalties if each.size), default=1)

    @property
    def waits(self) -> bool:
        """Whether `choose` must know the coming tokens, and so waits for the device."""
        return self._filter is not None

    def check(self) -> None:
        if self._filter:
            self._filter.check()

    def choose(self, logits: mx.array, known: list[int], coming: list[mx.array]) -> Choice:
        """The token after `known` and `coming`, from one row of logits."""
        settings = self._sampling
        if self._filter:
            allowed = self._filter.allowed(known, [int(token.item()) for token in coming])  # type: ignore[arg-type]
            logits = logits if allowed is None else mx.where(allowed, logits, -mx.inf)
        if self._processors:
            latest = mx.concatenate([mx.array(known[-self._context :], mx.uint32), *coming])
            logits = logits.astype(mx.float32)[None]
            for process in self._processors:
                logits = process(latest, logits)
            logits = logits[0]
        seed = (self._seed + (len(known) + len(coming)) * _STRIDE) % 2**64
        token, top = kernels.draw(logits, self._drawing, seed)
        if settings.logprobs is None:
            return Choice(token, top)
        logits = logits.astype(mx.float32)
        logprobs = logits - mx.logsumexp(logits)
        if not settings.logprobs:
            return Choice(token, logprobs[token])
        best = kernels.likeliest(logprobs, settings.logprobs)
        return Choice(token, logprobs[token], (best, logprobs[best]))
