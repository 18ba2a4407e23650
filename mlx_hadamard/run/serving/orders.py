"""Turns a request into jobs for the scheduler, and carries their answers to the HTTP thread."""

import asyncio
import re
from functools import partial

from ... import compat
from ...errors import InputError
from ...text.chat import texts_of
from ..decoding import Token
from ..prompts import Prompts, PromptTooLong
from ..sampling import Sampling
from .answers import Answer, Json, Piece, stop_finder
from .replies import usage
from .requests import MOST_CHOICES, ChatRequest, Refusal, Request, TextRequest
from .scheduler import Job

# A tokenizer's own code may name a file. Its name may hold spaces, so all that follows goes too.
_FROM_A_PATH_ON = re.compile(r"(?<![\w<])[~.]{0,2}/[^\s/]+/.*")


def _chat_prompt(request: ChatRequest, prompts: Prompts) -> list[int]:
    tokenizer, settings = prompts.tokenizer, request.template_args()
    if settings["tools"] and not tokenizer.has_tool_calling:
        message = "This model's tool calls cannot be read. Send no tools, or a tool_choice of none."
        raise Refusal(message, "tools", code="unsupported_parameter")
    messages = [message | {"content": message.get("content")} for message in request.messages]
    if "developer" not in str(tokenizer.chat_template):  # OpenAI's newer name for the system
        messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]
    if tokenizer.has_chat_template:
        return prompts.of_chat(messages, **settings)
    plain = [message | {"content": "".join(texts_of(message))} for message in messages]
    return prompts.of_text(compat.convert_chat(plain, request.role_mapping))


def _prompts(request: Request, prompts: Prompts, size: int) -> list[list[int]]:
    param = "messages" if isinstance(request, ChatRequest) else "prompt"
    try:
        if isinstance(request, TextRequest):
            if len(request.prompt) * request.n > MOST_CHOICES:
                raise InputError(f"The prompts times n must be at most {MOST_CHOICES}.")
            found = [prompts.of_text(x) if isinstance(x, str) else x for x in request.prompt]
        else:
            assert isinstance(request, ChatRequest)
            found = [_chat_prompt(request, prompts)]
        for prompt in found:
            prompts.check(prompt)
            if min(prompt) < 0 or max(prompt) >= size:
                raise InputError(f"The prompt has a token outside the model's 0 to {size - 1}.")
    except PromptTooLong as error:  # some agents look for the code, and others for these words
        message = f"This model's maximum context length is {error.limit} tokens. {error}"
        raise Refusal(message, param, code="context_length_exceeded") from None
    except (InputError, RecursionError) as error:
        raise Refusal(_FROM_A_PATH_ON.sub("...", str(error)), param) from None
    return found


class Order:
    """The choices of one request. Making it tokenizes, which is too slow for the event loop."""

    def __init__(
        self,
        request: Request,
        prompts: Prompts,
        usual: Sampling,
        size: int,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """`size` is that of the model's vocabulary."""
        self.request, self._loop = request, loop
        self._events: asyncio.Queue[tuple[int, Piece] | str] = asyncio.Queue()
        self.jobs: list[Job] = []
        self._answers: list[Answer] = []
        samplings, stops = request.samplings(usual, size), stop_finder(request)
        for prompt in _prompts(request, prompts, size):
            for sampling in samplings:
                scored = sampling.logprobs is not None
                self._answers.append(Answer(prompts.tokenizer, request, prompt, stops, scored))
                take = partial(self._take, len(self.jobs))
                self.jobs.append(Job(prompt, sampling, take, self._send))
        self._unsent = [Piece() for _ in self.jobs]
        self.unfinished = len(self.jobs)

    def _send(self, event: tuple[int, Piece] | str) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def _take(self, index: int, token: Token) -> bool:
        piece = self._unsent[index]
        piece.extend(self._answers[index].add(token))
        says_something = piece.content or piece.reasoning or piece.calls
        if piece.finish_reason or (self.request.stream and says_something):
            self._unsent[index] = Piece()
            self._send((index, piece))
        return piece.finish_reason is not None

    async def next(self) -> dict[int, Piece]:
        """A piece, by the index of its choice. Unless it is streamed, a choice is one piece."""
        if isinstance(event := await self._events.get(), str):
            raise Refusal(event, status=500)
        self.unfinished -= event[1].finish_reason is not None
        return dict([event])

    def usage(self) -> Json:
        firsts = self.jobs[:: self.request.n]
        return usage(
            prompt=sum(len(job.prompt) for job in firsts),
            cached=sum(job.cached for job in firsts),
            completion=sum(answer.tokens for answer in self._answers),
        )

    def cancel(self) -> None:
        for job in self.jobs:
            job.cancelled = True
        self.jobs = []  # they refer to this order, and a cycle would wait for the collector
