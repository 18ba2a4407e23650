"""Cuts documents into windows of tokens, as the GPTQ and QuaRot papers do."""

from collections.abc import Iterator

import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..errors import InputError

_PIECE_CHARACTERS, _MARGIN = 1 << 16, 1 << 11


def bos_prefix(tokenizer: TokenizerWrapper) -> list[int]:
    """The BOS token, if the tokenizer puts one before a text."""
    first, plain = tokenizer.encode("a")[0], tokenizer.encode("a", add_special_tokens=False)[0]
    return [first] if first == tokenizer.bos_token_id and first != plain else []


def _pieces(text: str, tokenizer: TokenizerWrapper) -> Iterator[np.ndarray]:
    """The tokens of one pass over `text`, which would take a hundred times its size in memory.

    Each piece is read with some of the text on either side, and keeps the tokens that start in it.
    """
    inner = tokenizer._tokenizer
    if len(text) <= _PIECE_CHARACTERS or not inner.is_fast:
        yield np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int32)
        return
    for start in range(0, len(text), _PIECE_CHARACTERS):
        end = start + _PIECE_CHARACTERS
        first = max(text.rfind(" ", 0, max(start - _MARGIN, 0)), 0)
        found = inner(
            text[first : end + _MARGIN],
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        starts = first + np.array([begin for begin, _ in found["offset_mapping"]], np.int64)
        last = end >= len(text)
        yield np.array(found["input_ids"], np.int32)[(starts >= start) & ((starts < end) | last)]


def tokenize(
    documents: list[str], tokenizer: TokenizerWrapper, enough: int | None = None
) -> np.ndarray:
    """The documents joined by two newlines. It may stop once it has `enough` tokens."""
    text, pieces = "\n\n".join(documents), []
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text holds half of a surrogate pair: {error}.") from None
    for piece in _pieces(text, tokenizer):
        pieces.append(piece)
        if enough is not None and sum(map(len, pieces)) >= enough:
            break
    return np.concatenate(pieces)


def cut(tokens: np.ndarray, length: int, prefix: list[int]) -> np.ndarray:
    """(windows, length): each starts with `prefix`, and none overlaps another.

    The remainder is dropped, unless it is all there is: then it is one short window.
    """
    body = min(length - len(prefix), len(tokens))
    if len(prefix) + body < 2:
        raise InputError("The text is too short: it takes two tokens to score one.")
    rows = tokens[: len(tokens) // body * body].reshape(-1, body)
    return np.concatenate([np.tile(np.array(prefix, np.int32), (len(rows), 1)), rows], axis=1)
