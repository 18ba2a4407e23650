"""Cuts documents into windows of tokens, as the GPTQ and QuaRot papers do."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .. import compat
from ..errors import InputError

_PIECE_CHARACTERS, _MARGIN = 1 << 16, 1 << 11


def bos_prefix(tokenizer: TokenizerWrapper) -> list[int]:
    """The BOS token, if the tokenizer puts one before a text."""
    first, plain = tokenizer.encode("a")[0], tokenizer.encode("a", add_special_tokens=False)[0]
    return [first] if first == tokenizer.bos_token_id and first != plain else []


def _topped_up(text: str, chunks: Iterator[str], length: float) -> str:
    """`text` and more, until it is longer than `length` or the chunks run out."""
    parts, size = [text], len(text)
    while size <= length and (chunk := next(chunks, None)) is not None:
        parts.append(chunk)
        size += len(chunk)
    return "".join(parts)


def _encoded(text: str, tokenizer: TokenizerWrapper) -> np.ndarray:
    return np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int32)


def _pieces(chunks: Iterator[str], tokenizer: TokenizerWrapper) -> Iterator[np.ndarray]:
    """The tokens of one pass over the text, which would take a hundred times its size in memory.

    Each piece is read with some of the text on either side, and keeps the tokens that start in it.
    """
    text = _topped_up("", chunks, _PIECE_CHARACTERS + _MARGIN)
    if len(text) <= _PIECE_CHARACTERS:
        yield _encoded(text, tokenizer)
        return
    first, start = 0, 0  # where the piece's margin begins in `text`, and where it does itself
    while start < len(text):
        end = start + _PIECE_CHARACTERS
        if len(text) <= end + _MARGIN:
            start, end = start - first, end - first
            text, first = _topped_up(text[first:], chunks, end + _MARGIN), 0
        found = compat.inner_tokenizer(tokenizer)(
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
        first, start = text.rfind(" ", *near), end
        if first < 0:
            first = int(starts[starts < near[1]].max(initial=near[0]))


def _one_pass(chunks: Iterator[str], tokenizer: TokenizerWrapper, enough: float) -> np.ndarray:
    """For a tokenizer in Python, which tells no offsets: ever longer beginnings of the text."""
    text, length = "", max(4 * enough, _PIECE_CHARACTERS)
    while len(text := _topped_up(text, chunks, length)) > length:
        tokens = _encoded(text[: int(length)], tokenizer)[:-_MARGIN]  # the cut changes the last
        if len(tokens) >= enough:
            return tokens
        length *= 2
    return _encoded(text, tokenizer)


def tokenize(
    chunks: Iterable[str], tokenizer: TokenizerWrapper, enough: float = math.inf
) -> np.ndarray:
    """The tokens of the chunks as one text. It stops reading soon after it has `enough`."""
    if not getattr(tokenizer, "is_fast", False):
        return _one_pass(iter(chunks), tokenizer, enough)
    pieces, count = [], 0
    for piece in _pieces(iter(chunks), tokenizer):
        pieces.append(piece)
        if (count := count + len(piece)) >= enough:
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
