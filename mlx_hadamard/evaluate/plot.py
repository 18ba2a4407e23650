"""The geometry of the pages' charts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_LEAST_KL = 1e-6  # anything below is rounding noise, and a log scale has no place for 0
_MOST_TICKS = 8


class Axis(NamedTuple):
    """Places are shares of its length."""

    ticks: list[tuple[float, float]]  # each one's value and place
    places: list[float]  # of the data


def axis_top(values: list[float]) -> float:
    """A round number at or above every value, whose quarters are round too."""
    quarter = max([*filter(math.isfinite, values), 1e-9]) / 4
    unit = 10.0 ** math.floor(math.log10(quarter))
    return 4 * unit * next(step for step in (1, 2, 2.5, 5, 10) if step * unit >= quarter * 0.999)


def linear_axis(values: Sequence[float]) -> Axis:
    """No value lies on either end."""
    step = axis_top([max(max(values) - min(values), 1)]) / 4
    first, last = math.floor(min(values) / step - 0.2), math.ceil(max(values) / step + 0.2)
    ticks = [(n * step, (n - first) / (last - first)) for n in range(first, last + 1)]
    return Axis(ticks, [(x / step - first) / (last - first) for x in values])


def log_axis(values: Sequence[float]) -> Axis:
    values = [max(x, _LEAST_KL) for x in values]
    low, high = min(values) / 1.1, max(values) * 1.1
    for digits in (1, 2, 5), (1, 3), (1,):
        marks = [digit * 10.0**power for power in range(-7, 40) for digit in digits]
        ends = max(x for x in marks if x <= low), min(x for x in marks if x >= high)
        if len(marks := [x for x in marks if ends[0] <= x <= ends[1]]) <= _MOST_TICKS:
            break

    def place(x: float) -> float:
        return math.log(x / marks[0]) / math.log(marks[-1] / marks[0])

    return Axis([(x, place(x)) for x in marks], list(map(place, values)))
