"""Completes a prompt, or holds a conversation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm import stream_generate
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache
from mlx_lm.sample_utils import make_sampler
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..checkpoint.loading import Checkpoint
from ..errors import InputError
from ..models.settings import context_limit
from ..text.chat import render
from ..text.windows import bos_prefix

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 256
    temp: float = 0.0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.max_tokens < 1 and self.max_tokens != -1:
            raise InputError(f"--max-tokens must be positive, or -1, not {self.max_tokens}.")
        if not 0 <= self.temp < math.inf:
            raise InputError(f"--temp must be 0 or more, not {self.temp}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.seed is not None and not 0 <= self.seed < 2**64:
            raise InputError(f"--seed must be from 0 to 2**64 - 1, not {self.seed}.")


@dataclass(frozen=True)
class Completion:
    text: str
    prompt_tokens: int
    prompt_tokens_per_second: float
    tokens: int
    tokens_per_second: float
    finish_reason: str
    peak_memory_gb: float


class Generator:
    """A model with its cache. A prompt that starts like the last one reuses the work."""

    def __init__(
        self, model: nn.Module, tokenizer: TokenizerWrapper, limit: int | None, sampling: Sampling
    ) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._limit, self._sampling = limit, sampling
        self._cache: list[Any] = []
        self._cached: list[int] = []
        if sampling.seed is not None:
            mx.random.seed(sampling.seed)

    @classmethod
    def open(cls, checkpoint: Checkpoint, sampling: Sampling) -> "Generator":
        tokenizer = checkpoint.tokenizer()
        return cls(checkpoint.model(), tokenizer, context_limit(checkpoint.config), sampling)

    def encode(self, messages: Messages, template: bool = True) -> list[int]:
        """The messages through the chat template, or without one, their bare text."""
        tokenizer = self._tokenizer
        text = "\n\n".join(message["content"] for message in messages)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError("The prompt is not valid UTF-8.") from None
        if not (template and tokenizer.has_chat_template):
            start, tokens = tokenizer.bos_token_id, tokenizer.encode(text, verbose=False)
            if bos_prefix(tokenizer) and tokens[1:2] == [start]:  # the text has its own BOS
                return tokens[1:]
            return tokens or ([] if start is None else [start])
        try:
            fitted = render(messages, tokenizer, add_generation_prompt=True).messages
        except InputError as error:
            raise InputError(
                f"The model's chat template refuses the prompt. ({error}) If it needs a system "
                "message, give --system-prompt. `generate --ignore-chat-template` goes without it."
            ) from None
        return tokenizer.apply_chat_template(fitted, add_generation_prompt=True)

    def _reuse(self, prompt: list[int]) -> int:
        """Cut the cache back to what it shares with `prompt`, and return that length."""
        cached, self._cached = self._cached, []  # until a run finishes, the cache is unknown
        pairs = enumerate(zip(cached, prompt[:-1], strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(cached), len(prompt) - 1))
        if shared and (shared == len(cached) or can_trim_prompt_cache(self._cache)):
            trim_prompt_cache(self._cache, len(cached) - shared)
            return shared
        self._cache = make_prompt_cache(self._model)
        return 0

    def _room(self, prompt: list[int]) -> int:
        asked, limit = self._sampling.max_tokens, self._limit
        if not prompt:
            raise InputError("The prompt is empty.")
        if limit is None:
            return asked
        if len(prompt) >= limit:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, which fills the model's limit of {limit}."
            )
        return limit - len(prompt) if asked == -1 else min(asked, limit - len(prompt))

    def complete(self, prompt: list[int], show: Callable[[str], object] = len) -> Completion:
        """`show` gets each piece of text as it is made."""
        room, shared = self._room(prompt), self._reuse(prompt)
        sampler = make_sampler(self._sampling.temp, self._sampling.top_p)
        pieces, tokens = [], []
        for step in stream_generate(
            self._model,
            self._tokenizer,
            prompt[shared:],
            room,
            sampler=sampler,
            prompt_cache=self._cache,
        ):
            pieces.append(step.text)
            tokens.append(step.token)
            show(step.text)
        self._cached = prompt + tokens  # mlx-lm reads each token before it hands it over
        return Completion(
            text="".join(pieces),
            prompt_tokens=len(prompt),
            prompt_tokens_per_second=step.prompt_tps,
            tokens=len(tokens),
            tokens_per_second=step.generation_tps,
            finish_reason=step.finish_reason,
            peak_memory_gb=step.peak_memory,
        )
