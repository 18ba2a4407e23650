"""Shares the model among jobs. Each turn reads one run of a prompt, and steps every decoder."""

import contextlib
import logging
import queue
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from ... import kernels
from ...errors import InputError, first_line
from ..decoding import Batch, Decoder, Text, Token, check_finite
from ..runner import Runner
from ..sampling import Sampling
from .prompt_cache import PromptCache

_IDLE_SECONDS = 0.5  # a wait without end might not hear Ctrl-C
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """One text to make. Another thread may hold it, so it has no arrays."""

    prompt: list[int]
    sampling: Sampling
    take: Callable[[Token], bool]  # says whether the answer is complete
    fail: Callable[[str], object]
    cancelled: bool = False
    cached: int = 0  # tokens of the prompt


@dataclass(frozen=True)
class _Reading:
    text: Text
    places: list[int]  # where the prompt cache wants a copy


class Scheduler:
    """Only `submit` is for other threads."""

    def __init__(self, runner: Runner, concurrency: int, cache_bytes: int) -> None:
        self._runner, self._concurrency = runner, concurrency
        self.prompt_cache = PromptCache(runner, cache_bytes)
        self._inbox: queue.SimpleQueue[list[Job]] = queue.SimpleQueue()
        self._waiting: list[Job] = []
        self._running: dict[Text, Job] = {}
        self._reading: _Reading | None = None
        self._decoders: list[Decoder] = []

    def submit(self, jobs: list[Job]) -> None:
        self._inbox.put(jobs)

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting) or not self._inbox.empty()

    def run(self) -> NoReturn:
        tidy = True
        while True:
            while self.busy:
                self.turn()
                tidy = False
            try:
                self._waiting += self._inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if not tidy:
                    kernels.return_memory()
                tidy = True

    def turn(self) -> None:
        while not self._inbox.empty():
            self._waiting += self._inbox.get()
        self._waiting = [job for job in self._waiting if not job.cancelled]
        if self._waiting and not self._reading and len(self._running) < self._concurrency:
            with self._failing([job := self._waiting.pop(0)]):
                self._start(job)
        if reading := self._reading:
            with self._failing([self._running[reading.text]]):
                self._read(reading)
        for decoder in self._decoders:
            with self._failing([self._running[text] for text in decoder.texts]):
                self._step(decoder)
        self._decoders = [decoder for decoder in self._decoders if decoder.texts]

    def _explained(self, error: Exception) -> str:
        cause = str(error) if isinstance(error, InputError) else kernels.explain_failure(error)
        _log.error("error: %s", cause or "A generation failed.", exc_info=not cause)
        return cause or f"The generation failed: {first_line(error)}"

    @contextlib.contextmanager
    def _failing(self, jobs: list[Job]) -> Iterator[None]:
        """An error ends these jobs. They must be all the jobs of any decoder that has one."""
        try:
            yield
        except Exception as error:
            cause = self._explained(error)
            for job in jobs:
                job.fail(cause)
            self._running = {text: job for text, job in self._running.items() if job not in jobs}
            self._decoders = [x for x in self._decoders if self._running.keys() >= set(x.texts)]
            if self._reading and self._reading.text not in self._running:
                self._reading = None
            self.prompt_cache.clear()  # it may hold the fault, or the memory that was lacking

    def _start(self, job: Job) -> None:
        cache, job.cached = self.prompt_cache.fetch(job.prompt)
        text = self._runner.start(job.prompt, job.sampling, cache, job.cached)
        places = self.prompt_cache.places(text, self._waiting[0].prompt if self._waiting else [])
        self._running[text], self._reading = job, _Reading(text, places)

    def _read(self, reading: _Reading) -> None:
        text, end = reading.text, len(reading.text.tokens) - 1
        if self._running[text].cancelled:
            self.prompt_cache.keep(text)  # a client that timed out will ask again
            del self._running[text]
            self._reading = None
            return
        if text.held < end:
            self._runner.read(text, next((x for x in reading.places if x > text.held), end))
            if text.held in reading.places:
                self.prompt_cache.keep(text)
        if text.held == end:
            self._join(self._runner.decoder(text))
            self._reading = None

    def _join(self, new: Decoder) -> None:
        if self._runner.batches and isinstance(new, Batch):
            for batch in self._decoders:
                if isinstance(batch, Batch) and batch.fits(*new.texts):
                    with self._failing([self._running[x] for x in (*batch.texts, *new.texts)]):
                        batch.absorb(new)
                    return
        self._decoders.append(new)

    def _step(self, decoder: Decoder) -> None:
        done = {text for text in decoder.texts if self._running[text].cancelled}
        spoilt = set()
        for text, token in decoder.step() if len(done) < len(decoder.texts) else ():
            if text not in done:
                try:
                    check_finite(token)
                    complete = self._running[text].take(token)
                except Exception as error:  # the rest of the batch is sound
                    self._running[text].fail(self._explained(error))
                    spoilt.add(text)
                    complete = True
                if complete or token.finish_reason:
                    done.add(text)
        leaving = [text for text in decoder.texts if text in done]
        if leaving:
            decoder.release(leaving)
        for text in leaving:
            del self._running[text]
            if text not in spoilt:
                self.prompt_cache.keep_answered(text)
        if spoilt:
            self.prompt_cache.clear()
