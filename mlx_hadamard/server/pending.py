"""Makes the engine's requests for a body, and carries their answers to the HTTP thread."""

import asyncio
import re
from functools import partial

from .. import compat
from ..engine.batching import Token
from ..engine.prompts import Prompts, PromptTooLong
from ..engine.sampling import Sampling
from ..engine.scheduler import Request
from ..errors import InputError
from ..text.chat import texts_of
from .bodies import MOST_CHOICES, APIError, Body, ChatBody, TextBody
from .output_parser import Delta, Json, OutputParser, stop_finder
from .replies import usage

# A tokenizer's own code may name a file. Its name may hold spaces, so all that follows goes too.
_FROM_A_PATH_ON = re.compile(r"(?<![\w<])[~.]{0,2}/[^\s/]+/.*")


def _chat_prompt(body: ChatBody, prompts: Prompts) -> list[int]:
    tokenizer, settings = prompts.tokenizer, body.template_args()
    if settings["tools"] and not tokenizer.has_tool_calling:
        message = "This model's tool calls cannot be read. Send no tools, or a tool_choice of none."
        raise APIError(message, "tools", code="unsupported_parameter")
    messages = [message | {"content": message.get("content")} for message in body.messages]
    if "developer" not in str(tokenizer.chat_template):  # OpenAI's newer name for the system
        messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]
    if tokenizer.has_chat_template:
        return prompts.of_chat(messages, **settings)
    plain = [message | {"content": "".join(texts_of(message))} for message in messages]
    return prompts.of_text(compat.convert_chat(plain, body.role_mapping))


def _prompts(body: Body, prompts: Prompts, size: int) -> list[list[int]]:
    param = "messages" if isinstance(body, ChatBody) else "prompt"
    try:
        if isinstance(body, TextBody):
            if len(body.prompt) * body.n > MOST_CHOICES:
                raise InputError(f"The prompts times n must be at most {MOST_CHOICES}.")
            found = [prompts.of_text(x) if isinstance(x, str) else x for x in body.prompt]
        else:
            assert isinstance(body, ChatBody)
            found = [_chat_prompt(body, prompts)]
        for prompt in found:
            prompts.check(prompt)
            if min(prompt) < 0 or max(prompt) >= size:
                raise InputError(f"The prompt has a token outside the model's 0 to {size - 1}.")
    except PromptTooLong as error:  # some agents look for the code, and others for these words
        message = f"This model's maximum context length is {error.limit} tokens. {error}"
        raise APIError(message, param, code="context_length_exceeded") from None
    except (InputError, RecursionError) as error:
        raise APIError(_FROM_A_PATH_ON.sub("...", str(error)), param) from None
    return found


class Pending:
    """The choices of one request. Making it tokenizes, which is too slow for the event loop."""

    def __init__(
        self,
        body: Body,
        prompts: Prompts,
        usual: Sampling,
        size: int,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """`size` is that of the model's vocabulary."""
        self.body, self._loop = body, loop
        self._events: asyncio.Queue[tuple[int, Delta] | str] = asyncio.Queue()
        self.requests: list[Request] = []
        self._parsers: list[OutputParser] = []
        samplings, stops = body.samplings(usual, size), stop_finder(body)
        for prompt in _prompts(body, prompts, size):
            for sampling in samplings:
                scored = sampling.logprobs is not None
                self._parsers.append(OutputParser(prompts.tokenizer, body, prompt, stops, scored))
                take = partial(self._take, len(self.requests))
                self.requests.append(Request(prompt, sampling, take, self._send))
        self._unsent = [Delta() for _ in self.requests]
        self.unfinished = len(self.requests)

    def _send(self, event: tuple[int, Delta] | str) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def _take(self, index: int, token: Token) -> bool:
        delta = self._unsent[index]
        delta.extend(self._parsers[index].add(token))
        says_something = delta.content or delta.reasoning or delta.calls
        if delta.finish_reason or (self.body.stream and says_something):
            self._unsent[index] = Delta()
            self._send((index, delta))
        return delta.finish_reason is not None

    async def next(self) -> dict[int, Delta]:
        """A delta, by the index of its choice. Unless it is streamed, a choice is one delta."""
        if isinstance(event := await self._events.get(), str):
            raise APIError(event, status=500)
        self.unfinished -= event[1].finish_reason is not None
        return dict([event])

    def usage(self) -> Json:
        firsts = self.requests[:: self.body.n]
        return usage(
            prompt=sum(len(each.prompt) for each in firsts),
            cached=sum(each.cached for each in firsts),
            completion=sum(answer.tokens for answer in self._parsers),
        )

    def cancel(self) -> None:
        for each in self.requests:
            each.cancelled = True
        self.requests = []  # they refer to this object, and a cycle would wait for the collector
