"""The routes, with the guards in front of them."""

import asyncio
import contextlib
import json
import logging
import time
from concurrent.futures import Executor
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from ...errors import first_line
from ..generation import Generator
from .access import Access
from .answers import Json, Piece
from .orders import Order
from .replies import Reply
from .requests import ChatRequest, Refusal, Request, TextRequest
from .scheduler import Scheduler

MOST_BODY_BYTES = 32 << 20
MOST_OPEN_REQUESTS = 512  # running or waiting
_KEEPALIVE_SECONDS = 5
_LARGE_BODY_BYTES = 256 << 10
_log = logging.getLogger(__name__)


async def _guard(access: Access, request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        access.check(request)
        return web.Response(status=204) if request.method == "OPTIONS" else await handler(request)
    except Refusal as error:
        refusal = error
    except web.HTTPException as error:
        refusal = Refusal(f"{request.method} {request.path}: {error.text}", status=error.status)
    except web.RequestPayloadError as error:
        refusal = Refusal(f"The body cannot be read: {first_line(error)}")
    except Exception as error:
        _log.exception("error: A request failed.")
        refusal = Refusal(f"The request failed: {first_line(error)}", status=500)
    headers = {"Retry-After": "1"} if refusal.status == 429 else None
    return web.json_response(refusal.body, status=refusal.status, headers=headers)


def _event(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


async def _next_event(order: Order, reply: Reply) -> bytes:
    try:
        async with asyncio.timeout(_KEEPALIVE_SECONDS):
            return _event(reply.of(await order.next()))
    except TimeoutError:
        return b": keepalive\n\n"


async def _streamed(http: web.Request, order: Order, reply: Reply) -> web.StreamResponse:
    first = await _next_event(order, reply)  # a failure this early still gets its status
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    response = web.StreamResponse(headers=headers)
    with contextlib.suppress(ConnectionError):  # the client has left
        await response.prepare(http)
        await response.write(first)
        try:
            while order.unfinished:
                await response.write(await _next_event(order, reply))
            if order.request.stream_options.include_usage:
                await response.write(_event(reply.of({}) | order.usage()))
        except Refusal as failure:
            await response.write(_event(failure.body))
        await response.write(b"data: [DONE]\n\n")
    return response


async def _whole(order: Order, reply: Reply) -> web.StreamResponse:
    pieces: dict[int, Piece] = {}
    while order.unfinished:
        pieces |= await order.next()
    return web.json_response(reply.of(dict(sorted(pieces.items()))) | order.usage())


class Routes:
    """They answer with the one model whatever a request names, so no client can load another."""

    def __init__(
        self,
        name: str,
        generator: Generator,
        scheduler: Scheduler,
        small: Executor,
        large: Executor,
    ) -> None:
        """Large bodies are tokenized on a thread of their own, so that no small one waits."""
        self._name, self._scheduler = name, scheduler
        self._small, self._large = small, large
        self._prompts, self._usual = generator.prompts, generator.sampling
        self._size, self._open = generator.runner.vocabulary_size, 0
        self._model = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "local",
            "max_model_len": generator.runner.limit,
        }

    async def _order(self, kind: type[Request], http: web.Request) -> Order:
        if (http.content_length or 0) > MOST_BODY_BYTES:  # aiohttp would read that much first
            raise web.HTTPRequestEntityTooLarge(MOST_BODY_BYTES, http.content_length or 0)
        body, loop = await http.read(), asyncio.get_running_loop()
        return await loop.run_in_executor(
            self._large if len(body) > _LARGE_BODY_BYTES else self._small,
            lambda: Order(kind.parse(body), self._prompts, self._usual, self._size, loop),
        )

    async def _complete(self, kind: type[Request], http: web.Request) -> web.StreamResponse:
        """aiohttp cancels this when the client leaves."""
        if self._open >= MOST_OPEN_REQUESTS:
            message = f"{self._open} requests are running or waiting. Try again later."
            raise Refusal(message, status=429, code="rate_limit_exceeded")
        self._open += 1
        order = None
        try:
            order = await self._order(kind, http)
            self._scheduler.submit(order.jobs)
            request = order.request
            reply = Reply(request.model or self._name, kind is ChatRequest, request.stream)
            return await (_streamed(http, order, reply) if request.stream else _whole(order, reply))
        finally:
            self._open -= 1
            if order:
                order.cancel()

    async def _models(self, http: web.Request) -> web.Response:
        listed = {"object": "list", "data": [self._model]}
        return web.json_response(self._model if http.match_info.get("name") else listed)

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    def application(self, access: Access) -> web.Application:
        guard = web.middleware(partial(_guard, access))
        application = web.Application(middlewares=[guard], client_max_size=MOST_BODY_BYTES)
        application.on_response_prepare.append(access.allow)
        application.add_routes(
            [
                web.post("/v1/chat/completions", partial(self._complete, ChatRequest)),
                web.post("/chat/completions", partial(self._complete, ChatRequest)),
                web.post("/v1/completions", partial(self._complete, TextRequest)),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.*}", self._models),
                web.get("/health", self._health),
            ]
        )
        return application
