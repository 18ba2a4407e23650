"""What a weight format must provide. Reading one is a kernel's job: see `kernels.dequantize`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import mlx.core as mx

from ...kernels import Matrix, Scheme

Tensors = Mapping[str, mx.array]  # by the last part of their names
Store = Callable[[str, mx.array], mx.array]  # rounds a named tensor to the dtype that holds it


@dataclass(frozen=True)
class Columns:
    """One group of a matrix's columns, whose turn to be rounded has come.

    Column k aims at `weight[k] + carried[k] + Σ_{j<k} feedback[j, k] * error[j]`, and a miss costs
    its square times `pivots[k]`.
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


class Codec(Protocol):
    """A weight format at one scheme."""

    parts: ClassVar[tuple[str, ...]]  # the tensors that a layer stores beside `weight`
    trained: ClassVar[tuple[str, ...]]  # those of them that distillation may move

    def __init__(self, scheme: Scheme) -> None: ...

    @staticmethod
    def asked(mode: str, bits: int | None, group_size: int | None) -> Scheme:
        """The scheme for a user's settings. None is the default, and a wrong value an error."""

    def fitted(self, shape: Sequence[int]) -> Scheme | None:
        """The nearest scheme that can hold a matrix of `shape`, if any can."""

    def alternatives(self, shape: Sequence[int]) -> dict[Scheme, dict[Scheme, float]]:
        """What a budget may choose from: schemes to try out, each with those that it stands for,
        and their squared errors over its own."""

    def input_scheme(self, bits: int, width: int) -> Scheme | None:
        """How a layer in this format rounds its input to `bits`, if it can."""

    def stored_bytes(self, shape: Sequence[int], dtype: mx.Dtype) -> int:
        """The size of all the tensors. `dtype` is that of the model's unquantized ones."""

    def round(self, columns: Columns, dtype: mx.Dtype) -> Rounded: ...

    def pack(self, codes: mx.array, ranges: Tensors, dtype: mx.Dtype) -> Matrix:
        """The stored form, from the codes and ranges of all groups side by side."""

    def stacked(self, below: Scheme) -> Scheme | None:
        """The scheme of this matrix on top of another, if their tensors can just be joined."""

    def moved(self, start: Tensors, offsets: Tensors, store: Store) -> Tensors:
        """The `trained` tensors, moved so that an offset of 1 shifts a weight by about a step."""
