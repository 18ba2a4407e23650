"""Listens, and runs the model until it is interrupted.

MLX stays on the main thread: another thread that has used it can abort the process as it exits.
"""

import asyncio
import contextlib
import ipaddress
import resource
import socket
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from aiohttp import web

from .. import kernels
from ..engine.generation import Generator, wired
from ..engine.prompt_cache import PromptCache
from ..engine.scheduler import Scheduler
from ..errors import InputError
from .access import Access
from .routes import MOST_OPEN_REQUESTS, Routes

_CONNECTIONS = 8 * MOST_OPEN_REQUESTS
_IDLE_CONNECTION_SECONDS = 300  # longer than clients keep theirs, so that they close first


@dataclass(frozen=True, kw_only=True)
class Settings:
    name: str
    host: str
    port: int
    access: Access
    concurrency: int
    cache_bytes: int | None

    def __post_init__(self) -> None:
        if self.concurrency < 1:
            raise InputError(f"--decode-concurrency must be positive, not {self.concurrency}.")
        if (key := self.access.api_key) is not None and (not key or key != key.strip()):
            raise InputError("The API key must not be empty, or start or end with a space.")


def _listen(host: str, port: int) -> socket.socket:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _CONNECTIONS:  # macOS starts with 256 open files
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(_CONNECTIONS, hard), hard))
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None


def _access_on(address: str, settings: Settings) -> Access:
    if ipaddress.ip_address(address).is_loopback:
        return replace(settings.access, loopback_name=settings.host)
    if settings.access.api_key is None:
        warnings.warn(
            f"Listening on {address} without --api-key: anyone who can reach this machine can use "
            "the model.",
            stacklevel=1,
        )
    return settings.access


@contextlib.contextmanager
def _answering(application: web.Application, listener: socket.socket) -> Iterator[None]:
    http = web.AppRunner(
        application,
        handler_cancellation=True,
        access_log=None,
        keepalive_timeout=_IDLE_CONNECTION_SECONDS,
        shutdown_timeout=0.1,
    )
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(http.setup())
        loop.run_until_complete(web.SockSite(http, listener, backlog=_CONNECTIONS).start())
        (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.run_until_complete(http.cleanup())


def serve(
    load: Callable[[], Generator], settings: Settings, ready: Callable[[str], object]
) -> None:
    """`load` runs once the port is known to be free. `ready` then gets the base URL."""
    with (
        _listen(settings.host, settings.port) as listener,
        ThreadPoolExecutor(1) as small,
        ThreadPoolExecutor(1) as large,
    ):
        (address, port, *_), host = listener.getsockname(), settings.host
        access = _access_on(address, settings)
        generator = load()
        # A cache is copied to be continued, so a third leaves room for the largest and its copy.
        most = kernels.free_memory() // 3 if settings.cache_bytes is None else settings.cache_bytes
        scheduler = Scheduler(
            runner := generator.runner, PromptCache(runner, most), settings.concurrency
        )
        routes = Routes(settings.name, generator, scheduler, small, large)
        application = routes.application(access)
        with _answering(application, listener), wired(generator.runner.model):
            ready(f"http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            scheduler.run()
