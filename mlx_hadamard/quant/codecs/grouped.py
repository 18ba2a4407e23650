"""What MLX's own formats share: a weight is `scale * level + bias`, for each group of a row.

Which range rounds a group best is partly luck, so many are tried, each with the error feedback
that it would really get. All are values that the stored format holds exactly, so the codes are
chosen for the levels that a runtime will see.
"""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from ... import kernels
from ...kernels import Scheme
from ...rotate.rows import Tensor, row_energies, rows_of
from ..covariance import MOST_BLOCKS
from .protocol import Arrangement, Columns, MatrixInfo, Rounded


@dataclass(frozen=True)
class Grouped:
    scheme: Scheme

    def arranged(self, weight: Tensor, info: MatrixInfo) -> Arrangement:
        def piece(rows: range) -> tuple[mx.array, Scheme]:
            return weight[rows.start : rows.stop], self.scheme

        if info.covariance is None:
            return Arrangement([range(weight.shape[0])], 1, piece, lambda matrix: matrix)
        # The costliest rows go first, so that cheaper ones take up their errors.
        own, found = rows_of(weight), info.covariance
        found = (
            found.by_rising_gradient if info.shape[2:] else found.by_rising_cost(row_energies(own))
        )
        order = found.rows.ravel()
        return Arrangement(
            runs=[range(len(order))],
            unit=found.height,
            piece=lambda rows: (own[mx.array(order[rows.start : rows.stop])], self.scheme),
            finish=lambda matrix: matrix.rows(mx.array(np.argsort(order))),
            covariance=found.slabs,
            block=found.height // MOST_BLOCKS,
        )

    def input_scheme(self, bits: int, width: int) -> Scheme | None:
        return whole_steps(bits, width)

    def stacked(self, below: Scheme) -> Scheme | None:
        return below if below == self.scheme else None

    def best_range(self, columns: Columns, scales: mx.array, biases: mx.array) -> Rounded:
        """Round on the cheapest of the candidates, (rows, candidates). The codes are levels."""
        levels, errors, choices = kernels.sweep(
            columns.weight,
            columns.carried,
            columns.feedback,
            columns.pivots,
            scales,
            biases,
            self.scheme,
        )
        candidates = {"scales": scales, "biases": biases}
        chosen = {k: mx.take_along_axis(x, choices[:, None], axis=1) for k, x in candidates.items()}
        return Rounded(levels, chosen, errors)


def whole_steps(bits: int, width: int) -> Scheme | None:
    """The usual rounding of activations: to whole multiples of each group's own step."""
    return None if width % 32 else Scheme(bits, 32 if width % 64 else 64)
