"""How the windows that the model samples begin."""

import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...text.chat import render, template_problem
from ...text.windows import bos_prefix
from ..source.opening import Source

FREE = -1  # a position that the model fills


def _user_turn_opening(tokenizer: TokenizerWrapper) -> list[int]:
    """The chat template up to the user's first word. From there the model plays both sides."""
    marker = "WRITTEN-BY-THE-MODEL"
    if not tokenizer.has_chat_template or template_problem(tokenizer):
        return []
    text = render([{"role": "user", "content": marker}], tokenizer).text
    return tokenizer.encode(text.partition(marker)[0], add_special_tokens=False)


def open_windows(source: Source, count: int, length: int, rng: np.random.Generator) -> np.ndarray:
    """Every other window opens a chat, if it can. The rest start at a random ordinary token."""
    tokenizer = source.tokenizer
    known = np.arange(min(tokenizer.vocab_size, source.layout.vocabulary))
    ordinary = np.setdiff1d(known, tokenizer.all_special_ids)
    chat, bos = _user_turn_opening(tokenizer)[: length // 2], bos_prefix(tokenizer)
    windows = np.full((count, length), FREE, np.int32)
    for index, window in enumerate(windows):
        opening = chat if chat and index % 2 else [*bos, rng.choice(ordinary)]
        window[: len(opening)] = opening
    return windows
