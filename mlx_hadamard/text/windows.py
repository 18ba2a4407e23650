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
    first = 0
    for start in range(0, len(text), _PIECE_CHARACTERS):
        end = start + _PIECE_CHARACTERS
        found = inner(
            text[first : end + _MARGIN],
            add_special_tokens=False,
            return_offsets_mapping=True,
            verbose=False,
        )
        starts = first + np.array([begin for begin, _ in found["offset_mapping"]], np.int64)
        last = end >= len(text)
        yield np.array(found["input_ids"], np.int32)[(starts >= start) & ((starts < end) | last)]
        # The next piece begins at a space, or in text without any, where a token of this one does.
        near = end - 2 * _MARGIN, end - _MARGIN
        first = text.rfind(" ", *near)
        if first < 0:
            first = int(starts[starts < near[1]].max(initial=near[0]))


def tokenize(
    documents: list[str], tokenizer: TokenizerWrapper, enough: int | None = None
) -> np.ndarray:
    """The documents joined by two newlines. It may stop once it has `enough` tokens."""
    text, pieces, count = "\n\n".join(documents), [], 0
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text holds half of a surrogate pair: {error}.") from None
    for piece in _pieces(text, tokenizer):
        pieces.append(piece)
        count += len(piece)
        if enough is not None and count >= enough:
            break
    return np.concatenate(pieces)


def cut(tokens: np.ndarray, length: int, prefix: list[int]) -> np.ndarray:
    """(windows, length): each starts with `prefix`, and none overlaps another.

    The remainder is dropped, unless it is all there is: then it is one short window. Where the text
    has its own BOS at the start of a window, as a chat template writes one, that is the prefix.
    """

    def after_bos(at: int) -> int:
        return at + len(prefix) * (tokens[at : at + len(prefix)].tolist() == prefix)

    at, rows = after_bos(0), []
    body = min(length - len(prefix), len(tokens) - at)
    if len(prefix) + body < 2:
        raise InputError("The text is too short: it takes two tokens to score one.")
    while at + body <= len(tokens):
        rows.append(tokens[at : at + body])
        at = after_bos(at + body)
    return np.concatenate([np.tile(np.array(prefix, np.int32), (len(rows), 1)), rows], axis=1)
