"""How long-running work reports on itself."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

# Called with the name of a stage, the steps that are done, and the steps in all.
Progress = Callable[[str, int, int], None]

_PRIOR_SHARE = 0.05  # an estimate weighs as much as timing this share of the work


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


class Expected(NamedTuple):
    """The estimated time of a stage."""

    stage: str
    seconds: Sequence[float]  # of each step, or of equal shares of the steps

    def split(self, done: int, total: int) -> tuple[float, float]:
        """The seconds of the steps that are done, and of the rest."""
        steps = self.seconds[-total:]  # a resumed stage has only its last steps
        ends = np.cumsum([0, *steps])
        past = float(np.interp(done / max(total, 1) * len(steps), range(len(ends)), ends))
        return past, float(ends[-1]) - past


def _pace(took: float, expected: float, whole: float, usual: float) -> float:
    prior = _PRIOR_SHARE * whole + 1e-9
    return (took + usual * prior) / (expected + prior)


class Countdown:
    """A `Progress` that hands `show` the seconds left of the whole job too, or None.

    It starts from the estimates that it is told to `expect`, and corrects them by the clock.
    """

    def __init__(self, show: Callable[[str, int, int, float | None], None]) -> None:
        self._show = show
        self.expect([])

    def expect(self, stages: Sequence[Expected]) -> None:
        """In their order. A name may repeat, and a resumed job skips some."""
        self._coming, self._whole = list(stages), sum(sum(each.seconds) for each in stages)
        self._current: Expected | None = None
        self._done, self._began = 0, 0.0
        self._stage = self._earlier = np.zeros(2)  # the seconds taken, and those expected

    def _left(self, stage: str, done: int, total: int) -> float | None:
        names = [each.stage for each in self._coming]
        if stage in names and (
            not self._current or stage != self._current.stage or done < self._done
        ):
            self._current, *self._coming = self._coming[names.index(stage) :]
            self._earlier, self._began = self._earlier + self._stage, time.monotonic()
        if self._current is None:
            return None
        past, rest = self._current.split(done, total) if stage == self._current.stage else (0, 0)
        self._done, self._stage = done, np.array([time.monotonic() - self._began, past])
        took, expected = self._earlier + self._stage
        overall = _pace(took, expected, self._whole, 1)
        later = sum(sum(each.seconds) for each in self._coming)
        return rest * _pace(self._stage[0], past, past + rest, overall) + later * overall

    def __call__(self, stage: str, done: int, total: int) -> None:
        self._show(stage, done, total, self._left(stage, done, total))
