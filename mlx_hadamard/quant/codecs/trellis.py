"""Trellis codes: within about a quarter of the least error that any code has on Gaussian weights.

`model_file/trellis.py` has the format, and `kernels/viterbi.py` the search. A fixed codebook clips
outliers, so a matrix is first made Gaussian on its output side too: each row is scaled, and rows
are mixed. The scales leave more error in the rows on which the model depends less.

A ring runs down one column, so error feedback goes column by column, as for the other codecs.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import mlx.core as mx
import numpy as np

from ... import kernels
from ...errors import InputError, check_choice
from ...kernels import Matrix, Rotation, Scheme, TrellisScheme
from ...model_file.trellis import BAND, LEAST_WORDS, MIXED_ROWS, MOST_WORDS, Run, TrellisLayout
from ...model_file.trellis_layers import TRELLIS_TENSORS
from ...rotate.balance import seeded_signs
from ...rotate.rows import Rows, Tensor, row_energies, rows_of
from .affine import BITS as AFFINE_BITS
from .affine import Affine
from .grouped import whole_steps
from .protocol import Arrangement, Capabilities, Columns, MatrixInfo, Rounded, Store, Tensors

BITS = range(2, 9)
_CELL_WIDTH = 32
# By effort: the bits by which a window exceeds a weight's own, and the window's usual limit.
# The search costs 2 ** window for each weight, and each further bit lowers the error by 3%.
_WINDOWS = {"fast": (7, 11), "default": (10, 13), "best": (11, 15)}
_LEAST_DEPTH = 7
# The codebook's spread over the weights', by bits. At high rates the tails must be covered.
_GAINS = {1: 0.88, 2: 1.0, 3: 1.08, 4: 1.12, 6: 1.22, 8: 1.28}
_CODEBOOK_RMS = math.sqrt(2 * 37 / 3) / 4  # each half is uniform within 0-1, 1-2, 2-4 or 4-8
# Costs are tried out in a format that needs no search. Its error is this share of the energy.
_TRIED, _TRIED_ERROR = Scheme(4, _CELL_WIDTH), 0.0052
_GRADIENT_FLOOR = 0.1  # of the median, added to each row's
_SCALE_LIMIT = 2.0**10


def _run(bands: int, words: int, effort: str) -> Run:
    depth, limit = _WINDOWS[effort]
    return Run(bands, words, max(min(words // 2 + depth, limit), words // 2 + _LEAST_DEPTH))


def _error(run: Run) -> float:
    """The expected KL of a rate, up to a factor. At low rates errors are no longer small."""
    waste = 1.17 + 0.3 * 2 ** (0.6 * (_LEAST_DEPTH - run.window + run.words / 2))
    return waste * 2.0**-run.words * (1 + 5 * 2.0**-run.words)


def _scheme(info: MatrixInfo, words: Sequence[int]) -> TrellisScheme:
    """`words` has an entry for each band."""
    runs = tuple(_run(len(list(same)), int(n), info.effort) for n, same in itertools.groupby(words))
    by_token = info.frequencies is not None
    mixed = not (info.looked_up or by_token)
    return TrellisScheme.of(TrellisLayout(info.shape[-2], _CELL_WIDTH, runs, mixed, by_token))


def _by_band(values: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, np.arange(0, len(values), BAND))


def _floored(gradients: np.ndarray) -> np.ndarray:
    return gradients + _GRADIENT_FLOOR * np.median(gradients) + 1e-30


def _saving(info: MatrixInfo) -> float:
    """The share of an error's cost that is left once rows are scaled by their gradients."""
    if info.gradients is None or info.energies is None:
        return 1.0
    costs = info.energies * _floored(info.gradients) + 1e-300
    return float(np.square(_by_band(np.sqrt(costs))).sum() / BAND / costs.sum())


def _output_scales(weight: Rows, info: MatrixInfo, mixed: bool) -> mx.array:
    """They are exact in both float16 and bfloat16, and have random signs where rows are mixed.

    After mixing, all the scaled rows of a band have one error. Its cost is least where a scale's
    fourth power is the row's energy over its gradient's.
    """
    energies = row_energies(weight)
    logs = np.log(np.maximum(energies, 1e-6 * energies.mean() + 1e-300)) / 2
    if mixed:
        logs = logs / 2 - (0 if info.gradients is None else np.log(_floored(info.gradients)) / 4)
    scales = np.clip(np.exp(logs - np.median(logs)), 1 / _SCALE_LIMIT, _SCALE_LIMIT)
    exact = mx.array(scales, mx.float32).astype(mx.bfloat16).astype(mx.float32)
    return exact * seeded_signs(len(scales), info.seed, "outputs") if mixed else exact


def _mixed(rows: mx.array) -> mx.array:
    mixing = Rotation(mx.ones(len(rows)), MIXED_ROWS)
    return mx.contiguous(kernels.transform(mx.contiguous(rows.T), rotation=mixing).T)


@dataclass(frozen=True)
class Trellis:
    """A plain `Scheme` is what was asked for. `fitted` makes a matrix's `TrellisScheme` of it."""

    scheme: Scheme
    capabilities: ClassVar = Capabilities(
        native=False,
        format_version=3,
        uses_gradients=True,
        mixes_rates=True,
        search_grows=True,
        trained=("output_scales",),
        trained_by_row=True,
    )

    @property
    def _layout(self) -> TrellisLayout:
        assert isinstance(self.scheme, TrellisScheme)
        return self.scheme.layout

    @property
    def parts(self) -> tuple[str, ...]:
        return TRELLIS_TENSORS if self._layout.reordered else TRELLIS_TENSORS[:2]

    @staticmethod
    def asked(mode: str, bits: int | None, group_size: int | None) -> Scheme:
        if group_size is not None:
            raise InputError("Trellis codes have no groups. Leave out the group size.")
        check_choice("In trellis mode, bits", 4 if bits is None else bits, BITS)
        return Scheme(int(bits or 4), _CELL_WIDTH, mode)

    def _fallback(self, info: MatrixInfo) -> Affine | None:
        """For a matrix that no band fits. One with few rows is tiny, so it gets 8 bits."""
        if len(info.shape) > 1 and info.shape[-2] < BAND:
            return Affine(Scheme(8, 64))
        if info.foreign or info.shape[-1] % _CELL_WIDTH:
            return Affine(Scheme(min(bits for bits in AFFINE_BITS if bits >= self.scheme.bits), 64))
        return None

    def fitted(self, info: MatrixInfo) -> Scheme | None:
        if other := self._fallback(info):
            return other.fitted(info)
        return _scheme(info, [2 * self.scheme.bits] * -(-info.shape[-2] // BAND))

    def alternatives(self, info: MatrixInfo) -> dict[Scheme, dict[Scheme, float]]:
        if other := self._fallback(info):
            return other.alternatives(info)
        bands = -(-info.shape[-2] // BAND)
        shares = np.full(bands, _saving(info) / bands)
        rates = [np.full(bands, words) for words in (4, *range(LEAST_WORDS, MOST_WORDS + 1))]
        if info.frequencies is not None:  # a band's best rate rises by a word as its share doubles
            shares = _by_band(np.sort(info.frequencies)[::-1])
            levels = np.arange(LEAST_WORDS - 4, MOST_WORDS + 2, 1 / 8)
            wanted = np.round(np.log2(shares * bands) + levels[:, None])
            rates += list(np.clip(wanted, LEAST_WORDS, MOST_WORDS))
        options: dict[Scheme, float] = {}
        for scheme in (_scheme(info, list(words)) for words in rates):
            errors = np.repeat(
                [*map(_error, scheme.layout.runs)], [r.bands for r in scheme.layout.runs]
            )
            options[scheme] = float(shares @ errors) / _TRIED_ERROR
        return {_TRIED: options}

    def input_scheme(self, bits: int, width: int) -> Scheme | None:
        return whole_steps(bits, width)

    def stored_bytes(self, shape: Sequence[int], dtype: mx.Dtype) -> int:
        layout, width = self._layout, shape[-1]
        words = sum(run.bands * run.words for run in layout.runs) * width
        scales = -(-layout.rows // BAND) * (width // layout.group_size) + layout.rows
        positions = layout.reordered * layout.rows * self._position_dtype.size
        return math.prod(shape[:-2]) * (4 * words + dtype.size * scales + positions)

    @property
    def _position_dtype(self) -> mx.Dtype:
        return mx.uint16 if self._layout.rows <= 2**16 else mx.uint32

    def arranged(self, weight: Tensor, info: MatrixInfo) -> Arrangement:
        layout, rows = self._layout, rows_of(weight)
        scales, order = _output_scales(rows, info, layout.mixed), np.arange(layout.rows)
        if layout.reordered:
            assert info.frequencies is not None
            order = np.argsort(-info.frequencies, kind="stable")
        ends = list(itertools.accumulate(BAND * run.bands for run in layout.runs))
        runs = dict(zip(map(range, [0, *ends], ends), layout.runs, strict=False))

        def piece(span: range) -> tuple[mx.array, Scheme]:
            # Spare rows of the last band repeat other rows, so that its scales suit all.
            chosen = mx.array(order[np.array(span) % layout.rows])
            x = rows[chosen] / scales[chosen, None]
            x = _mixed(x) if layout.mixed else x
            run = next(run for whole, run in runs.items() if span.start in whole)
            own = (run._replace(bands=len(span) // BAND),)
            return x, TrellisScheme.of(layout._replace(rows=len(span), runs=own, reordered=False))

        def finish(matrix: Matrix) -> Matrix:
            parts = {
                **matrix.parts,
                "output_scales": scales.astype(matrix.parts["cell_scales"].dtype),
            }
            if layout.reordered:
                parts["positions"] = mx.array(np.argsort(order)).astype(self._position_dtype)
            return Matrix(matrix.weight, scheme=self.scheme, parts=parts)

        if (found := info.covariance) is None or found.height == BAND:
            return Arrangement(list(runs), BAND, piece, finish)
        assert layout.mixed and len(runs) == 1 and not info.shape[2:]
        slabs = found.scaled(1 / scales).through(_mixed).slabs
        return Arrangement(list(runs), found.height, piece, finish, slabs, BAND)

    def round(self, columns: Columns, dtype: mx.Dtype) -> Rounded:
        (run,) = self._layout.runs
        gain = float(np.interp(run.words / 2, list(_GAINS), list(_GAINS.values()))) / _CODEBOOK_RMS
        targets = (columns.weight + columns.carried).reshape(-1, BAND * self._layout.group_size)
        spread = mx.sqrt(mx.square(targets).mean(axis=1))
        scales = (gain * spread).astype(dtype).astype(mx.float32)
        rings, errors = kernels.trellis_sweep(
            columns.weight, columns.carried, columns.feedback, scales, run.words, run.window
        )
        return Rounded(rings, {"cell_scales": scales[:, None]}, errors)

    def pack(self, codes: mx.array, ranges: Tensors, dtype: mx.Dtype) -> Matrix:
        parts = {"cell_scales": ranges["cell_scales"].astype(dtype)}
        return Matrix(codes, scheme=self.scheme, parts=parts)

    def stacked(self, below: Scheme) -> Scheme | None:
        assert isinstance(below, TrellisScheme)
        upper, lower = self._layout, below.layout
        if upper.rows % BAND or upper.reordered or lower.reordered:
            return None
        if (upper.group_size, upper.mixed) != (lower.group_size, lower.mixed):
            return None
        both = upper._replace(rows=upper.rows + lower.rows, runs=upper.runs + lower.runs)
        return TrellisScheme.of(both)

    def moved(self, start: Tensors, offsets: Tensors, store: Store) -> Tensors:
        step = 2.0 ** (2 - self.scheme.bits)  # of an affine grid with this error, over a weight
        scales = start["output_scales"].astype(mx.float32) * (1 + step * offsets["output_scales"])
        return {"output_scales": store("output_scales", scales)}
