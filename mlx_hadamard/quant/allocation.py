"""Spends a budget of bytes where it lowers the error most."""

import math

import numpy as np

_BUCKETS = 1 << 16


def choose(options: list[list[tuple[int, float]]], budget: int) -> list[int]:
    """For each item, the index of one of its (bytes, error) options: the choice with the least
    error in all, among those within `budget`. That must hold every item's smallest option."""
    smallest = [min(size for size, _ in item) for item in options]
    components = [
        [size - least for size, _ in item] for item, least in zip(options, smallest, strict=True)
    ]
    spare = min(budget - sum(smallest), sum(map(max, components)))
    # Sizes are rounded up to whole buckets, so the result may be a little under, but never over.
    unit = math.gcd(*(size for item in components for size in item)) or 1
    unit *= max(-(-spare // (unit * _BUCKETS)), 1)
    least = np.zeros(spare // unit + 1)  # the least error so far, by the buckets allowed
    picks = []
    for item, sizes in zip(options, components, strict=True):
        errors = np.full((len(item), len(least)), np.inf)
        for row, size, (_, error) in zip(errors, sizes, item, strict=True):
            if (cost := -(-size // unit)) < len(least):
                row[cost:] = least[: len(least) - cost] + error
        picks.append(errors.argmin(axis=0).astype(np.uint8))
        least = errors.min(axis=0)
    chosen, left = [], len(least) - 1
    for pick, sizes in zip(reversed(picks), reversed(components), strict=True):
        chosen.append(int(pick[left]))
        left -= -(-sizes[chosen[-1]] // unit)
    return chosen[::-1]
