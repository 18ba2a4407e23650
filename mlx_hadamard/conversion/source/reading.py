"""Checks that the source, as it was read, can predict ordinary text.

The KL of a conversion compares the result with the source as this package read it, so it stays
small when both are noise. How well the source predicts English depends on no such comparison.
"""

import math

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...checkpoint.streaming import Streamed
from ...errors import InputError
from ...kernels import cross_entropy
from ...models.settings import context_limit
from ...text.chat import render
from ...text.windows import bos_prefix
from ..job import Job
from .opening import Source

TEXT = (
    "The town library opens at nine o'clock in the morning and closes at five in the afternoon. "
    "It is not a large building, but it has books for children as well as for adults, and there "
    "is a quiet room at the back where students can do their homework. If you want to borrow a "
    "book, you will need a library card. You can keep the book for up to three weeks, and then you "
    "have to bring it back so that other people can read it. Many people also come to the library "
    "to use a computer, to read the newspaper, or just to get out of the rain."
)
_QUESTION = "Describe a town library in a few simple sentences."
# Bits for each byte compare across tokenizers, which a perplexity does not. GPT-2, Pythia-160m and
# SmolLM2 need 0.6 to 0.8. SmolLM2-135M needs 1.4 with RoPE's other pairing of channels.
MOST_BITS_PER_BYTE = 1.3
_STAGE = "Checking the source"


def bits_per_byte(source: Source, opening: list[int]) -> float:
    """What the built-in text costs after the tokens of `opening`, with one layer held at a time."""
    tokenizer, limit = source.tokenizer, context_limit(source.checkpoint.config)
    tokens = [*opening, *tokenizer.encode(TEXT, add_special_tokens=False, verbose=False)][:limit]
    first = max(len(opening), 1)
    if len(tokens) <= first or max(tokens) >= source.layout.vocabulary:
        return math.inf
    logits = Streamed(source.checkpoint, source.layout.decoder_layers)(mx.array([tokens[:-1]]))
    losses = cross_entropy(logits[0, first - 1 :], mx.array(tokens[first:]))
    nats = float(losses.astype(mx.float32).sum())
    size = len(tokenizer.decode(tokens[first:]).encode())
    return nats / math.log(2) / max(size, 1) if math.isfinite(nats) else math.inf


def _answer_opening(tokenizer: TokenizerWrapper) -> list[int]:
    """The chat template up to the first word of an answer, if it can take a conversation."""
    turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": TEXT}]
    try:
        text = render(turns, tokenizer).text if tokenizer.has_chat_template else ""
    except InputError:
        return []
    return tokenizer.encode(text.partition(TEXT)[0], add_special_tokens=False, verbose=False)


def check_reading(job: Job) -> None:
    source = job.original
    job.progress(_STAGE, 0, 1)
    bits = bits_per_byte(source, bos_prefix(source.tokenizer))
    # Some chat models have unlearnt text that is not part of a conversation.
    if bits > MOST_BITS_PER_BYTE and (opening := _answer_opening(source.tokenizer)):
        bits = min(bits, bits_per_byte(source, opening))
    job.progress(_STAGE, 1, 1)
    if bits > MOST_BITS_PER_BYTE:
        cost = f"needs {bits:.1f} bits a byte for" if math.isfinite(bits) else "cannot score"
        job.notes.add(
            f"The source looks misread or damaged: it {cost} a simple English text, where a "
            "working model needs under 1. Unless it is tiny, untrained or knows no English, the "
            "result will be wrong too, however small its KL. Compare the source's answers in "
            "`mlx-hadamard generate` with those in transformers."
        )
