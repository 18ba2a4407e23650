"""Reads trellis codes, with nothing but MLX's ordinary operations.

A matrix is cut into bands of 64 rows. Each column of a band is a ring of `words` 32-bit words,
which makes `words / 2` bits for each weight. Row t reads `window` bits from bit `t * words // 2`,
and a hash turns them into its value. Neighbouring windows overlap, so the encoder searches whole
rings. Then come a scale for each cell of a band, a Hadamard matrix over each 32 rows, the rows' own
order, and a scale for each row.

Such codes are from "QTIP" (Tseng et al., 2024).
"""

import functools
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import mlx.core as mx

BAND, MIXED_ROWS = 64, 32
# The product's two halves, masked, are float16 values whose sum is exact and nearly Gaussian.
HASH_MULTIPLIER, HASH_MASK, HASH_SCALE = 0x51C58871, 0x8FF88FF8, 4096.0
LEAST_WORDS, MOST_WORDS, WIDEST_WINDOW = 2, 16, 16


class Run(NamedTuple):
    """Neighbouring bands of one rate."""

    bands: int
    words: int
    window: int


class TrellisLayout(NamedTuple):
    """All that a reader needs besides the tensors. The last band may have rows to spare."""

    rows: int
    group_size: int  # the columns of a cell
    runs: tuple[Run, ...]
    mixed: (
        bool  # through the Hadamard matrix. An embedding's rows are not, so one can be read alone.
    )
    reordered: bool  # the tensor `positions` says where each row is stored


@functools.lru_cache(maxsize=1024)
def band_table(runs: tuple[Run, ...]) -> mx.array:
    """(bands, 3): each band's first word, its number of words, and its window as a mask."""
    bands = [run for run in runs for _ in range(run.bands)]
    starts = itertools.accumulate((run.words for run in bands), initial=0)
    rows = [
        (start, run.words, 2**run.window - 1) for start, run in zip(starts, bands, strict=False)
    ]
    table = mx.array(rows, mx.uint32)
    mx.eval(table)
    return table


def window_values(windows: mx.array) -> mx.array:
    """The value that each uint32 window stands for, in float32."""
    hashed = windows * mx.array(HASH_MULTIPLIER, mx.uint32) & mx.array(HASH_MASK, mx.uint32)
    low, high = (half.astype(mx.uint16).view(mx.float16) for half in (hashed, hashed >> 16))
    return (low.astype(mx.float32) + high.astype(mx.float32)) * HASH_SCALE


def _stored_rows(tensors: Mapping[str, mx.array], layout: TrellisLayout, at: mx.array) -> mx.array:
    """The rows that are stored at the positions `at`, with their cells' scales."""
    start, words, mask = band_table(layout.runs)[at // BAND].T
    bit = at % BAND * words // 2
    places = start + bit // 32, start + (bit // 32 + 1) % words
    low, high = (mx.take(tensors["weight"], place, axis=-2) for place in places)
    shift = (bit % 32)[:, None]
    windows = (low >> shift | high << 1 << (31 - shift)) & mask[:, None]
    values = mx.stop_gradient(window_values(windows))
    scales = mx.take(tensors["cell_scales"], at // BAND, axis=-2)
    return (mx.unflatten(values, -1, (-1, layout.group_size)) * scales[..., None]).flatten(-2)


def trellis_rows(
    tensors: Mapping[str, mx.array], layout: TrellisLayout, rows: mx.array
) -> mx.array:
    """Some rows of a matrix that is not mixed, in float32."""
    at = (tensors["positions"][rows] if layout.reordered else rows).astype(mx.uint32).flatten()
    found = _stored_rows(tensors, layout, mx.stop_gradient(at))
    found = found.reshape(*rows.shape, found.shape[-1])
    return found * tensors["output_scales"][rows][..., None]


def trellis_span(
    tensors: Mapping[str, mx.array], layout: TrellisLayout, start: int, end: int
) -> mx.array:
    """The rows from `start`, a multiple of 64, up to `end`, in float32."""
    if not layout.mixed:
        return trellis_rows(tensors, layout, mx.arange(start, end))
    at = mx.arange(start, end + -end % MIXED_ROWS, dtype=mx.uint32)
    columns = _stored_rows(tensors, layout, at).swapaxes(-1, -2)
    blocks = mx.hadamard_transform(mx.unflatten(columns, -1, (-1, MIXED_ROWS)))
    rows = blocks.flatten(-2).swapaxes(-1, -2)[..., : end - start, :]
    return rows * tensors["output_scales"][..., start:end, None]
