"""Cuts documents into windows of tokens, as the GPTQ and QuaRot papers do."""

import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..errors import InputError


def bos_prefix(tokenizer: TokenizerWrapper) -> list[int]:
    """The BOS token, if the tokenizer puts one before a text."""
    first, plain = tokenizer.encode("a")[0], tokenizer.encode("a", add_special_tokens=False)[0]
    return [first] if first == tokenizer.bos_token_id and first != plain else []


def tokenize(documents: list[str], tokenizer: TokenizerWrapper) -> np.ndarray:
    text = "\n\n".join(documents)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text holds half of a surrogate pair: {error}.") from None
    return np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int32)


def cut(tokens: np.ndarray, length: int, prefix: list[int]) -> np.ndarray:
    """(windows, length): each starts with `prefix`, and none overlaps another.

    The remainder is dropped, unless it is all there is: then it is one short window.
    """
    body = min(length - len(prefix), len(tokens))
    if len(prefix) + body < 2:
        raise InputError("The text is too short: it takes two tokens to score one.")
    rows = tokens[: len(tokens) // body * body].reshape(-1, body)
    return np.concatenate([np.tile(np.array(prefix, np.int32), (len(rows), 1)), rows], axis=1)
