"""What a weight format must provide. Reading one is a kernel's job: see `kernels.dequantize`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar, Protocol

import mlx.core as mx
import numpy as np

from ...kernels import Matrix, Scheme
from ...rotate.rows import Tensor
from ..covariance import Covariance

Tensors = Mapping[str, mx.array]  # by the last part of their names
Store = Callable[[str, mx.array], mx.array]  # rounds a named tensor to the dtype that holds it


@dataclass(frozen=True, eq=False)
class MatrixInfo:
    """What is known of a matrix and its place in the model. A codec takes what it needs."""

    shape: tuple[int, ...]
    _: KW_ONLY
    effort: str = "default"
    seed: int = 0
    looked_up: bool = False  # single rows are read, as from an embedding
    foreign: bool = False  # its module can run only MLX's own formats
    # By row, through all the matrices of a stack. Each is None where it is not known.
    frequencies: np.ndarray | None = None  # of its token, if rows are tokens
    gradients: np.ndarray | None = None  # the mean square of the loss's gradient at its output
    energies: np.ndarray | None = None  # the mean square of its weights
    covariance: Covariance | None = None  # of those gradients. A stack's matrices share one

    def of_matrix(self, index: int) -> "MatrixInfo":
        """For one of a stack."""
        if self.gradients is None or len(self.gradients) == self.shape[-2]:
            return self
        return replace(self, gradients=self.gradients.reshape(-1, self.shape[-2])[index])


@dataclass(frozen=True)
class Arrangement:
    """A matrix as the rows that are really rounded, which a codec may scale, mix and reorder."""

    runs: list[range]  # each has one rate, and is solved in pieces
    unit: int  # a piece is a multiple of this many rows
    piece: Callable[[range], tuple[mx.array, Scheme]]
    finish: Callable[[Matrix], Matrix]  # given all the packed pieces, stacked
    covariance: mx.array | None = None  # of the gradients at these rows, for each `unit` of them
    block: int = 0  # so many of those rows must be rounded at once


@dataclass(frozen=True)
class Columns:
    """One group of a matrix's columns, whose turn to be rounded has come.

    Column k aims at `weight[k] + carried[k] + Σ_{j<k} feedback[j, k] * error[j]`, and a miss costs
    its square times `pivots[k]`. Several matrices of one height may lie one below the other, in
    each of the arrays.
    """

    weight: mx.array  # (rows, group size)
    carried: mx.array  # the errors that earlier groups feed forward, of the same shape
    feedback: mx.array
    pivots: mx.array


@dataclass(frozen=True)
class Rounded:
    """What a codec makes of `Columns`."""

    codes: mx.array  # the last axis has an entry for each column
    ranges: Tensors  # the last axis of each has one entry, for the whole group
    errors: mx.array  # the weights less their rounded values


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What other code may ask of a format. The defaults are those of MLX's own formats."""

    native: bool = True  # any MLX runtime reads it. Otherwise it needs the model file
    format_version: int = 1  # the first of a checkpoint that can hold it
    uses_gradients: bool = False  # it scales each row by how much the output depends on it
    mixes_rates: bool = False  # rows, and layers that stack, may each have a rate of their own
    search_grows: bool = False  # rounding takes longer at a higher rate
    trained: tuple[str, ...] = ()  # those of its `parts` that distillation may move
    trained_by_row: bool = False  # they have a value for each row, and not for each group


class Codec(Protocol):
    """A weight format at one scheme."""

    capabilities: ClassVar[Capabilities]

    def __init__(self, scheme: Scheme) -> None: ...

    @property
    def parts(self) -> tuple[str, ...]:
        """The tensors that a layer stores beside `weight`."""

    @staticmethod
    def asked(mode: str, bits: int | None, group_size: int | None) -> Scheme:
        """The scheme for a user's settings. None is the default, and a wrong value an error."""

    def fitted(self, info: MatrixInfo) -> Scheme | None:
        """The nearest scheme that can hold the matrix, if any can. It may be another codec's."""

    def alternatives(self, info: MatrixInfo) -> dict[Scheme, dict[Scheme, float]]:
        """The schemes that a budget may choose from.

        Each key is a scheme whose error is measured, on a sample of 64 rows. Its value holds the
        choices that this measurement stands for, each with its squared error relative to the key's.
        """

    def input_scheme(self, bits: int, width: int) -> Scheme | None:
        """How a layer in this format rounds its input to `bits`, if it can."""

    def stored_bytes(self, shape: Sequence[int], dtype: mx.Dtype) -> int:
        """The size of all the tensors. `dtype` is that of the model's unquantized ones."""

    def arranged(self, weight: Tensor, info: MatrixInfo) -> Arrangement: ...

    def round(self, columns: Columns, dtype: mx.Dtype) -> Rounded: ...

    def pack(self, codes: mx.array, ranges: Tensors, dtype: mx.Dtype) -> Matrix:
        """The stored form, from the codes and ranges of all groups side by side."""

    def stacked(self, below: Scheme) -> Scheme | None:
        """The scheme of this matrix on top of another, if their tensors can just be joined."""

    def moved(self, start: Tensors, offsets: Tensors, store: Store) -> Tensors:
        """The `trained` tensors, moved so that an offset of 1 shifts a weight by about a step."""
