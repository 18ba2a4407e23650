"""The search for the closest trellis rings, in plain MLX. `model_file/trellis.py` has the format.

Without its lowest bits, a row's window is the start of the next row's. Those shared bits are a
state, so Viterbi's algorithm finds the closest windows: it goes back through the rows, noting the
least error from each state on, and then follows the cheapest way forward.

A ring must end in the state in which it starts. A first search, with the seam in its middle,
proposes that state, and a second holds both ends to it. That is from "QTIP" (Tseng et al., 2024).
"""

import functools

import mlx.core as mx

from ..model_file.trellis import BAND, WIDEST_WINDOW, window_values
from .rounding import first_columns


@functools.cache
def codebook() -> mx.array:
    """The value of every window."""
    values = window_values(mx.arange(2**WIDEST_WINDOW, dtype=mx.uint32))
    mx.eval(values)
    return values


def _cheapest_way(
    targets: mx.array, words: int, window: int, ends: mx.array | None
) -> list[mx.array]:
    """Each row's window, for targets of (rings, 64). `ends` is each ring's first and last state."""
    strides = [(words + row % 2) // 2 for row in range(BAND)]  # the bits that leave after a row
    rings, values = mx.arange(len(targets)), codebook()[: 2**window]
    states = mx.arange(2 ** (window - strides[-1]))
    costs = mx.zeros((1, len(states)))
    if ends is not None:
        costs = mx.where(states == ends[:, None], 0.0, mx.inf)
    choices = []
    for row in reversed(range(BAND)):
        totals = mx.square(targets[:, row, None] - values) + mx.repeat(costs, 2 ** strides[row], 1)
        by_fresh_bits = mx.unflatten(totals, 1, (2 ** strides[row - 1], -1))
        costs = by_fresh_bits.min(axis=1)
        choices.append(by_fresh_bits.argmin(axis=1).astype(mx.uint8))
    state, windows = costs.argmin(axis=1) if ends is None else ends, []
    for row, choice in enumerate(reversed(choices)):
        windows.append(
            choice[rings, state].astype(mx.uint32) << (window - strides[row - 1]) | state
        )
        state = windows[-1] >> strides[row]
    return windows


def _closest_rings(targets: mx.array, words: int, window: int) -> mx.array:
    around_seam = _cheapest_way(mx.roll(targets, BAND // 2, axis=1), words, window, None)
    seam = around_seam[BAND // 2 - 1] >> (words + 1) // 2
    return mx.stack(_cheapest_way(targets, words, window, seam), axis=1)


def _as_words(windows: mx.array, words: int) -> mx.array:
    """(rings, 64) to (rings, words). Each bit comes from the last window that holds it."""
    bits = mx.arange(32 * words, dtype=mx.uint32)
    rows = (2 * bits + 1) // words
    stream = (windows[:, rows] >> (bits - rows * words // 2) & 1) << bits % 32
    return mx.unflatten(stream, 1, (words, 32)).sum(axis=-1)


def trellis_sweep(
    weight: mx.array,
    carried: mx.array,
    feedback: mx.array,
    scales: mx.array,
    words: int,
    window: int,
) -> tuple[mx.array, mx.array]:
    """Round some columns in turn, each to the closest rings. The targets are those of `sweep`.

    `weight` and `carried` are (64 * bands, columns), and `scales` has one value for each band.
    Returns the rings, (words * bands, columns), and the weights less their rounded values.
    """
    targets, scales = weight + carried, scales[:, None]
    rings, errors, first = [], [], first_columns(weight, feedback)
    for k in range(weight.shape[1]):
        scaled = mx.where(scales == 0, 0, targets[:, k].reshape(-1, BAND) / scales)
        windows = _closest_rings(scaled, words, window)
        rings.append(_as_words(windows, words).flatten())
        errors.append(weight[:, k] - (codebook()[windows] * scales).flatten())
        targets = targets + errors[-1][:, None] * feedback[first + k]
        mx.eval(rings[-1], targets)
    return mx.stack(rings, axis=1), mx.stack(errors, axis=1)
