"""Completes a prompt, or holds a conversation."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import wired_limit
from mlx_lm.models.cache import trim_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..checkpoint.loading import Checkpoint, PathLike
from ..errors import InputError
from ..models.settings import context_limit
from .api import adapted_model
from .decoding import Cache, Text, Token, check_finite, shared_length, trimmable
from .drafting import Draft
from .prompts import Prompts, TemplateRefuses
from .runner import Runner
from .sampling import Sampling
from .spelling import Speller

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Completion:
    text: str
    prompt_tokens: int
    prompt_tokens_per_second: float
    tokens: int
    tokens_per_second: float
    finish_reason: str
    peak_memory_gb: float
    tokens_from_draft: int | None


@contextlib.contextmanager
def wired(model: nn.Module) -> Iterator[None]:
    """Keeps the weights in a Mac's memory. Where they barely fit, mlx-lm prints a warning."""
    with contextlib.ExitStack() as stack:
        with contextlib.redirect_stdout(sys.stderr):
            stack.enter_context(wired_limit(model))
        yield


class Generator:
    """A model with its cache. A prompt that starts like the last one reuses the work."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: TokenizerWrapper,
        limit: int | None,
        sampling: Sampling,
        draft: Draft | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.runner = Runner(model, tokenizer, limit, draft)
        self.prompts = Prompts(tokenizer, limit, template_args or {})
        self.sampling = sampling
        self._cache: Cache = []
        self._cached: list[int] = []

    @classmethod
    def open(
        cls,
        checkpoint: Checkpoint,
        sampling: Sampling,
        *,
        adapter_path: PathLike | None = None,
        draft: Checkpoint | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> "Generator":
        tokenizer, limit = checkpoint.tokenizer(), context_limit(checkpoint.config)
        guesser = None if draft is None else Draft.open(draft, tokenizer)
        model = adapted_model(checkpoint, adapter_path)
        return cls(model, tokenizer, limit, sampling, guesser, template_args)

    @property
    def has_template(self) -> bool:
        return self.prompts.tokenizer.has_chat_template

    def encode(self, messages: Messages, template: bool = True) -> list[int]:
        """The messages through the chat template, or without one, their bare text."""
        if not (template and self.has_template):
            return self.prompts.of_text("\n\n".join(message["content"] for message in messages))
        try:
            return self.prompts.of_chat(messages)
        except TemplateRefuses as error:
            raise InputError(
                f"{error} If it needs a system message, give --system-prompt. "
                "`generate --ignore-chat-template` goes without it."
            ) from None

    def _start(self, prompt: list[int]) -> Text:
        """With the cache cut back to what it shares with `prompt`."""
        cache, cached = self._cache, self._cached
        self._cache, self._cached = [], []  # until a run finishes, the cache is unknown
        shared = shared_length(cached, prompt[:-1])
        if shared < len(cached) and not trimmable(cache):
            shared = 0
        trim_prompt_cache(cache, len(cached) - shared)
        return self.runner.start(prompt, self.sampling, cache, shared)

    def _tokens(self, text: Text) -> Iterator[Token]:
        while text.held < len(text.tokens) - 1:
            self.runner.read(text, len(text.tokens) - 1)
        decoder = self.runner.decoder(text)
        while decoder.texts:
            for _, token in decoder.step():
                check_finite(token)
                yield token
            if token.finish_reason:
                decoder.release([text])
        self._cache, self._cached = text.cache, text.tokens[: text.held]

    def complete(
        self, prompt: list[int], show: Callable[[str], object] = len, chat: bool = False
    ) -> Completion:
        """`show` gets each piece of text as it is made. Outside a `chat`, it joins the prompt's."""
        self.prompts.check(prompt)
        text, speller = self._start(prompt), Speller(self.prompts.tokenizer, () if chat else prompt)
        unread, pieces, times = len(prompt) - text.held, [], [time.perf_counter()]
        with wired(self.runner.model):
            for token in self._tokens(text):
                times.append(time.perf_counter())
                pieces.append(speller.add(token))
                show(pieces[-1])
        return Completion(
            text="".join(pieces),
            prompt_tokens=len(prompt),
            prompt_tokens_per_second=unread / (times[1] - times[0]),
            tokens=len(pieces),
            tokens_per_second=len(pieces) / (time.perf_counter() - times[1]),
            finish_reason=str(token.finish_reason),
            peak_memory_gb=mx.get_peak_memory() / 1e9,
            tokens_from_draft=text.from_draft if self.runner.draft else None,
        )
