"""Parts an answer's tokens into content, reasoning and tool calls, and ends it at a stop string."""

import json
import secrets
import string
from dataclasses import dataclass, field

from mlx_lm.generate import TextStateMachine
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..engine.detokenizer import Detokenizer
from ..engine.tokens import Token
from ..text.calls import Json as Json
from ..text.calls import parse_json, read_calls, recipient
from ..text.dialects import Dialect
from .bodies import Body, ChatBody

ID_LENGTH = 9  # Mistral's templates take no other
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


def opened_part(dialect: Dialect, opening: str) -> str:
    """Where a prompt leaves off: in "reasoning", in the "answer" after it, or before both."""
    if dialect.reasoning is None:
        return ""
    start, end = map(opening.rfind, dialect.reasoning)
    if start > end:
        return "reasoning"
    closed = end >= 0 and not opening[end + len(dialect.reasoning[1]) :].strip()
    return "answer" if closed and not dialect.harmony else ""


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))


def stop_finder(body: Body) -> TextStateMachine:
    return TextStateMachine({"normal": [(stop, None) for stop in body.stop]})


class _Sorter:
    """Sorts the text of a chat's answer by the dialect's markers."""

    def __init__(self, dialect: Dialect, body: ChatBody, opening: str) -> None:
        self._dialect, self._body, self.calls = dialect, body, 0
        self._part, self._header, self._call = dialect.first_part, "", ""
        self._blank, self._literal = True, False  # of the content so far
        self._start = ""  # the marker of the call that is being written
        if not dialect.harmony and opened_part(dialect, opening) == "reasoning":
            self._part = "reasoning"
        edges = dialect.transitions
        if body.is_constrained and "reasoning" in edges:  # the grammar has calls only after it
            edges = edges | {"reasoning": [x for x in edges["reasoning"] if x[1] != "tool"]}
        self._markers = TextStateMachine(edges).make_state(self._part)
        if dialect.harmony:  # the prompt has begun the header, and perhaps the body
            self.add(Delta(), opening.rpartition("<|start|>")[2])

    def _parsed_calls(self) -> list[Json]:
        body, form = self._body, self._dialect.calls
        if form is None or body.tool_choice == "none":
            return []
        forced = body.is_constrained and not self._dialect.harmony
        parse, quoted = (parse_json, True) if forced else (form.parse, form.quoted)
        try:
            found = read_calls(self._header + self._call, parse, body.tools, quoted)
        except Exception:  # each model's parser has its own ways to fail
            return []
        names = {function["name"] for function in body.callable_functions}
        if form.bare and not self._start and any(call["name"] not in names for call in found):
            return []
        calls = []
        for call in found if body.allows_several_calls else found[:1]:
            arguments = call["arguments"]
            text = (
                arguments if type(arguments) is str else json.dumps(arguments, ensure_ascii=False)
            )
            function = {"name": call["name"], "arguments": text}
            calls.append(
                {"id": call.get("id") or _new_id(), "type": "function", "function": function}
            )
        return calls

    def _end_call(self, delta: Delta, marker: str = "", whole: bool = True) -> None:
        """A call that is cut off, or that does not parse, is given as the text that it is."""
        if calls := self._parsed_calls() if whole else []:
            delta.calls += [{"index": n} | call for n, call in enumerate(calls, self.calls)]
            self.calls += len(calls)
        else:
            delta.content += self._start + self._call + marker
        self._call = ""

    def _resolved(self, part: str, text: str) -> str:
        """What the text really is, where the markers alone do not say."""
        form = self._dialect.calls
        if part == "body":
            if recipient(self._header):
                return "tool"
            return "reasoning" if "<|channel|>analysis" in self._header else "normal"
        if part == "normal" and form and form.bare and self._body.callable_functions:
            marked = form.start and self._body.is_constrained  # as the grammar has them
            opens = self._blank and text.lstrip().startswith("{") and not marked
            return "tool" if opens or (self._part == "tool" and not self._start) else part
        return part

    def _sort(self, delta: Delta, marked: str, text: str) -> None:
        part, form = self._resolved(marked, text), self._dialect.calls
        if self._part == "tool" != part:
            self._end_call(delta, form.end if form and self._start else "")
        if part == "tool" != self._part:
            self._start = (form.start or form.other_starts[0]) if form and marked == part else ""
        if part == "header" != self._part:
            self._header = ""
        if marked == "body" and self._part == "header":
            self._header += "<|message|>"
        self._part = part
        if part == "header":
            self._header += text
        elif part == "tool":
            self._call += text
        elif part == "reasoning":
            delta.reasoning += text
        elif part == "normal":
            if self._blank and self._body.is_constrained:
                text = text.lstrip("\n ")  # the gap after the reasoning, or between calls
                self._literal = bool(text) and not self._dialect.harmony
            self._blank &= not text.strip()
            delta.content += text

    def add(self, delta: Delta, text: str) -> None:
        if self._literal:  # a string in a formatted answer may spell a marker
            delta.content += TextStateMachine.flush(self._markers)[1] + text
            self._markers = TextStateMachine.discard(self._markers)[0]
            return
        self._markers, segments = TextStateMachine.split(self._markers, text)
        for segment in segments:
            self._sort(delta, *segment)

    def finish(self, delta: Delta) -> None:
        _, text, marked = TextStateMachine.flush(self._markers)
        self._sort(delta, marked, text)
        if self._part == "tool":  # some models end a call with the end of the answer
            self._end_call(delta, whole=delta.finish_reason == "stop")
        elif self._part == "header" and "<|" not in self._header:  # it wrote no header at all
            delta.content += self._header.removeprefix("assistant")


class OutputParser:
    """Text that may be the start of a stop string or of a marker is held back until it is known."""

    def __init__(
        self,
        tokenizer: TokenizerWrapper,
        dialect: Dialect,
        body: Body,
        prompt: list[int],
        *,
        opening: str,
        stops: TextStateMachine,
        scored: bool,
    ) -> None:
        """`opening` is the text with which the prompt has begun the answer."""
        chat = body if isinstance(body, ChatBody) else None
        continues = prompt if chat is None or chat.continue_final_message else ()
        self._detokenizer, self._scored = Detokenizer(tokenizer, continues), scored
        self._sorter = _Sorter(dialect, chat, opening) if chat else None
        self._one_call = chat is not None and not chat.allows_several_calls
        self._stops, self.tokens = stops.make_state(), 0

    def _score(self, token: int, logprob: float) -> Json:
        raw = self._detokenizer.bytes_of(token)
        text, logprob = raw.decode(errors="replace"), max(logprob, _LOWEST)
        return {"id": token, "token": text, "bytes": list(raw), "logprob": logprob}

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
        if (sorter := self._sorter) is None:
            delta.content = text
            return delta
        sorter.add(delta, text)
        if sorter.calls and self._one_call:
            delta.finish_reason = "stop"
        elif delta.finish_reason:
            sorter.finish(delta)
        if sorter.calls and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"
        return delta
