"""OpenAI's shapes of a completion, whole and in chunks."""

import itertools
import time
import uuid

from ..engine.detokenizer import starts_character
from ..version import __version__
from .output_parser import Delta, Json


class Reply:
    def __init__(self, model: str, chat: bool, stream: bool) -> None:
        self._chat, self._stream = chat, stream
        self._offsets: dict[int, int] = {}  # of each choice's next token in its text
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4()}",
            "object": "chat.completion" + ".chunk" * stream if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"mlx-hadamard-{__version__}",
        }

    def _message(self, delta: Delta, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        if delta.content or not self._stream:
            message["content"] = delta.content or (None if delta.calls else "")
        if delta.reasoning:
            message["reasoning"] = delta.reasoning
        if delta.calls:
            message["tool_calls"] = delta.calls
        return message

    def _columns(self, index: int, scores: list[Json]) -> Json:
        """The older form, which text completions have."""
        lengths = (sum(map(starts_character, score["bytes"])) for score in scores)
        *offsets, self._offsets[index] = itertools.accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": [score["token"] for score in scores],
            "token_logprobs": [score["logprob"] for score in scores],
            "top_logprobs": [
                {other["token"]: other["logprob"] for other in reversed(score["top_logprobs"])}
                for score in scores
            ],
            "text_offset": offsets,
        }

    def _choice(self, index: int, delta: Delta) -> Json:
        first = index not in self._offsets
        self._offsets.setdefault(index, 0)
        logprobs = {"content": delta.logprobs} if delta.logprobs else None
        choice = {"index": index, "finish_reason": delta.finish_reason, "logprobs": logprobs}
        if self._chat:
            return choice | {"delta" if self._stream else "message": self._message(delta, first)}
        if logprobs:
            logprobs |= self._columns(index, delta.logprobs)
        return choice | {"text": delta.content}

    def of(self, deltas: dict[int, Delta]) -> Json:
        return self._head | {"choices": [self._choice(*pair) for pair in deltas.items()]}


def usage(prompt: int, cached: int, completion: int) -> Json:
    counts = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    return {"usage": counts}
