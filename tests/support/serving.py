"""Runs `serve` on a thread of the test's own process, which saves starting Python again."""

import contextlib
import queue
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from mlx_hadamard.cli import console
from mlx_hadamard.cli.arguments import parse
from mlx_hadamard.engine.scheduler import Scheduler
from mlx_hadamard.server import listening
from support.clients import client_of


def _ctrl_c():
    raise KeyboardInterrupt
    yield


@contextlib.contextmanager
def serving(folder, *flags):
    """Gives an openai client, which has the server's `scheduler` as an attribute."""
    arguments, events = parse(list(map(str, ["serve", folder, "--port", 0, *flags]))), queue.Queue()

    def scheduler(*settings):
        events.put(made := Scheduler(*settings))
        return made

    def event():
        return running.result() if (found := events.get(timeout=120)) is running else found

    with ThreadPoolExecutor(1) as thread:
        with (
            mock.patch.object(listening, "Scheduler", scheduler),
            mock.patch.object(console, "stream", events.put),
        ):
            (running := thread.submit(arguments.run, arguments)).add_done_callback(events.put)
            made, url = event(), event().split()[-1]
        try:
            with client_of(url).with_options(timeout=60) as client:
                client.scheduler = made
                yield client
        finally:
            made.submit(_ctrl_c())
        with pytest.raises(KeyboardInterrupt):
            running.result()
