"""How the windows that the model samples begin.

Half of them are left to the model, and give its usual text. The others start on a topic, so that
code, mathematics, tools and other languages are there even if it would seldom turn to them.
"""

import functools
import itertools
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...errors import InputError
from ...text.chat import render, template_problem
from ...text.windows import bos_prefix
from ..source.opening import Source
from .steering import routed_counts, steered
from .topics import DOCUMENTS, ERRANDS, QUESTIONS, TOOLS, in_turn

FREE = -1  # a position that the model fills


def _tokens(tokenizer: TokenizerWrapper, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _user_turn_opening(tokenizer: TokenizerWrapper) -> list[int]:
    """The chat template up to the user's first word. From there the model plays both sides."""
    marker = "WRITTEN-BY-THE-MODEL"
    if not tokenizer.has_chat_template or template_problem(tokenizer):
        return []
    text = render([{"role": "user", "content": marker}], tokenizer).text
    return _tokens(tokenizer, text.partition(marker)[0])


def _asked(tokenizer: TokenizerWrapper, question: str) -> list[int]:
    """A reasoning model reasons if its template has it do so by default."""
    settings = {"add_generation_prompt": True} | ({"tools": TOOLS} if question in ERRANDS else {})
    with suppress(InputError):
        text = render([{"role": "user", "content": question}], tokenizer, **settings).text
        return _tokens(tokenizer, text)
    return []


def _topics(source: Source, chats: bool, longest: int) -> dict[str, list[int]]:
    """By its own text, each opening that the model can take. Documents and chats take turns."""
    tokenizer, bos = source.tokenizer, bos_prefix(source.tokenizer)
    openings = {text: bos + _tokens(tokenizer, text) for text in DOCUMENTS}
    openings |= {text: _asked(tokenizer, text) for text in QUESTIONS if chats}
    return {
        text: tokens
        for text in in_turn(DOCUMENTS, QUESTIONS if chats else [])
        if len(bos) < len(tokens := openings[text]) <= longest
        and max(tokens) < source.layout.vocabulary
    }


def _on_topics(source: Source, topics: dict[str, list[int]], steering: bool) -> Iterator[list[int]]:
    """Each in turn. With `steering`, every other one is for the experts that have seen least."""
    openings = list(topics.values())
    if not (steering and topics and source.layout.experts_per_token):
        return itertools.cycle(openings)
    texts = list(map(functools.partial(_tokens, source.tokenizer), topics))
    return (openings[index] for index in steered(routed_counts(source, texts)))


def open_windows(
    source: Source, shape: tuple[int, int], rng: np.random.Generator, steering: bool
) -> np.ndarray:
    """Of each four, one starts at a random ordinary token, and one opens a chat if it can."""
    tokenizer, longest = source.tokenizer, 3 * shape[1] // 4
    known = np.arange(min(tokenizer.vocab_size, source.layout.vocabulary))
    ordinary = np.setdiff1d(known, tokenizer.all_special_ids)
    chat, bos = _user_turn_opening(tokenizer)[: shape[1] // 2], bos_prefix(tokenizer)
    topics = _topics(source, bool(chat), longest)
    if topics:  # each seed starts elsewhere
        listed, first = list(topics.items()), rng.integers(len(topics))
        topics = dict(listed[first:] + listed[:first])
    on_topic = _on_topics(source, topics, steering)
    windows = np.full(shape, FREE, np.int32)
    for index, window in enumerate(windows):
        opening = chat if chat and index % 2 else [*bos, rng.choice(ordinary)]
        opening = next(on_topic, opening) if index % 4 > 1 else opening
        window[: len(opening)] = opening
    return windows
