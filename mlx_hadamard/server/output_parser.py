"""Parts an answer's tokens into content, reasoning and tool calls, and ends it at a stop string."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Any

from mlx_lm.generate import TextStateMachine, make_text_state_machine
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..engine.batching import Token
from ..engine.detokenizer import Detokenizer
from .bodies import Body, ChatBody

Json = dict[str, Any]
_OPENING = 11  # tokens at the end of a prompt, among which a template may open the reasoning
_LOWEST = -9999.0  # OpenAI's log-probability of the impossible: JSON has no infinity


@dataclass
class Delta:
    """An answer, or a stretch of one."""

    content: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    finish_reason: str | None = None

    def extend(self, other: "Delta") -> None:
        self.content += other.content
        self.reasoning += other.reasoning
        self.calls += other.calls
        self.logprobs += other.logprobs
        self.finish_reason = other.finish_reason


def _first_part(tokenizer: TokenizerWrapper, prompt: list[int]) -> str:
    tail = prompt[-_OPENING:]
    thinks = tokenizer.has_thinking and (
        tokenizer.rfind_think_start(tail) > tokenizer.rfind_think_end(tail)
    )
    return tokenizer.response_initial_state or ("reasoning" if thinks else "normal")


def stop_finder(body: Body) -> TextStateMachine:
    return TextStateMachine({"normal": [(stop, None) for stop in body.stop]})


class OutputParser:
    """Text that may be the start of a stop string or of a marker is held back until it is known."""

    def __init__(
        self,
        tokenizer: TokenizerWrapper,
        body: Body,
        prompt: list[int],
        stops: TextStateMachine,
        scored: bool,
    ) -> None:
        self._tokenizer, self._scored = tokenizer, scored
        self._chat = body if isinstance(body, ChatBody) else None
        self._detokenizer = Detokenizer(tokenizer, () if self._chat else prompt)
        self._part = _first_part(tokenizer, prompt) if self._chat else "normal"
        markers = make_text_state_machine(tokenizer) if self._chat else TextStateMachine()
        self._stops, self._markers = stops.make_state(), markers.make_state(self._part)
        self._call, self._calls = "", 0
        self.tokens = 0

    def _score(self, token: int, logprob: float) -> Json:
        raw = self._detokenizer.bytes_of(token)
        text, logprob = raw.decode(errors="replace"), max(logprob, _LOWEST)
        return {"id": token, "token": text, "bytes": list(raw), "logprob": logprob}

    def _parsed_calls(self) -> list[Json]:
        assert self._chat is not None
        if self._chat.tool_choice == "none":
            return []
        try:
            found = self._tokenizer.tool_parser(self._call, self._chat.tools or None)
            calls = []
            for call in found if isinstance(found, list) else [found]:
                arguments = call.get("arguments", {})
                if not isinstance(arguments, str):
                    arguments = json.dumps(arguments, ensure_ascii=False)
                function = {"name": str(call["name"]), "arguments": arguments}
                name = call.get("id") or str(uuid.uuid4())
                calls.append({"id": name, "type": "function", "function": function})
        except Exception:  # each model's parser has its own ways to fail
            return []
        return calls if self._chat.parallel_tool_calls else calls[:1]

    def _end_call(self, delta: Delta, marker: str, whole: bool = True) -> None:
        """A call that is cut off, or that does not parse, is given as the text that it is."""
        if calls := self._parsed_calls() if whole else []:
            delta.calls += [{"index": n} | call for n, call in enumerate(calls, self._calls)]
            self._calls += len(calls)
        else:
            delta.content += self._tokenizer.tool_call_start + self._call + marker
        self._call = ""

    def _sort(self, delta: Delta, segments: list[tuple[str, str]]) -> None:
        for part, text in segments:
            if self._part == "tool" != part:
                self._end_call(delta, self._tokenizer.tool_call_end)
            self._part = part
            if part == "tool":
                self._call += text
            elif part == "reasoning":
                delta.reasoning += text
            elif part == "normal":
                delta.content += text

    def add(self, token: Token) -> Delta:
        self.tokens += 1
        delta = Delta(finish_reason=token.finish_reason)
        if self._scored and token.finish_reason != "stop":
            others = [self._score(*pair) for pair in token.alternatives]
            delta.logprobs.append(self._score(token.id, token.score) | {"top_logprobs": others})
        self._stops, text, state = TextStateMachine.step(self._stops, self._detokenizer.add(token))
        if state is None:
            delta.finish_reason = "stop"
        elif delta.finish_reason:
            text += TextStateMachine.flush(self._stops)[1]
        self._markers, segments = TextStateMachine.split(self._markers, text)
        self._sort(delta, segments)
        if self._chat and self._calls and not self._chat.parallel_tool_calls:
            delta.finish_reason = "stop"
        elif delta.finish_reason:
            self._sort(delta, [(self._part, TextStateMachine.flush(self._markers)[1])])
            if self._part == "tool":  # some models end a call with the end of the answer
                self._end_call(delta, "", whole=delta.finish_reason == "stop")
        if self._calls and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"
        return delta
