"""Turns tokens back into text."""

import re

from mlx_lm.tokenizer_utils import BPEStreamingDetokenizer, TokenizerWrapper, _byte_decoder

from .decoding import Token


class Speller:
    """The text of one answer. End tokens have none, nor has the padding of a vocabulary."""

    def __init__(self, tokenizer: TokenizerWrapper) -> None:
        self._tokenizer, self._detokenizer = tokenizer, tokenizer.detokenizer

    def _piece(self, token: int) -> str | None:
        if token in self._tokenizer.eos_token_ids:
            return None
        try:
            return self._tokenizer.convert_ids_to_tokens(token)
        except (IndexError, KeyError):  # as tokenizers in Python answer. Those in Rust give None
            return None

    def add(self, token: Token) -> str:
        """The text that this token completes."""
        if self._piece(token.id) is not None:
            self._detokenizer.add_token(token.id)
        if token.finish_reason:
            self._detokenizer.finalize()
        return self._detokenizer.last_segment

    def bytes_of(self, token: int) -> bytes:
        """What a token adds in the middle of a text. That may be part of a character."""
        if (piece := self._piece(token)) is None:
            return b""
        if isinstance(self._detokenizer, BPEStreamingDetokenizer):
            table = _byte_decoder()
            return bytes(map(table.get, piece)) if table.keys() >= set(piece) else piece.encode()
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        once, twice = (self._tokenizer.decode([token] * count) for count in (1, 2))
        return twice[len(once) :].encode()  # a decoder drops the space before the first token
