"""What the kernels take besides plain arrays."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import mlx.core as mx

Mask = mx.array | str | None


@dataclass(frozen=True)
class Minifloat:
    """A sign-magnitude float without infinities."""

    mantissa_bits: int
    smallest_normal: float
    largest: float


E2M1 = Minifloat(1, 1.0, 6.0)
E4M3 = Minifloat(3, 2.0**-6, 448.0)


@dataclass(frozen=True)
class Grid:
    """One of MLX's packed formats: a weight is `scale * level + bias`, for each group of a row."""

    bits: int
    group_size: int
    mode: str = "affine"

    @property
    def minifloat(self) -> Minifloat | None:
        """The levels, or None if they are the integers from 0 to 2**bits - 1."""
        if self.mode == "affine":
            return None
        return E2M1 if self.bits == 4 else E4M3


@dataclass(frozen=True, eq=False)
class Operand:
    """Arrays that outlive a call. A back end keeps its own form of them in `memo`."""

    memo: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"memo": {}}  # it holds raw addresses, which a copy must not share


@dataclass(frozen=True, eq=False)
class Rotation(Operand):
    """Multiply by `multiplier` (float32), then apply a Hadamard matrix to each `block` values."""

    multiplier: mx.array
    block: int


@dataclass(frozen=True, eq=False)
class Norm(Operand):
    """RMSNorm, or LayerNorm if `centred`."""

    gain: mx.array
    eps: float
    centred: bool = False
    shift: mx.array | None = None


@dataclass(frozen=True)
class Activation:
    """`f(x)`, or `f(gate) * up` for an input that is `gate` and `up` side by side."""

    function: Literal["silu", "gelu", "gelu_tanh"]
    gated: bool


Prologue = Norm | Activation | None


@dataclass(frozen=True, eq=False)
class Matrix(Operand):
    """A linear layer's weights, (outputs, inputs): dense, or packed on `grid`.

    For `expert_linear`, every array has one more axis in front.
    """

    weight: mx.array
    bias: mx.array | None = None
    grid: Grid | None = None
    scales: mx.array | None = None
    biases: mx.array | None = None
    input_grid: Grid | None = None  # its input is rounded on this, after any transform

    @property
    def shape(self) -> tuple[int, int]:
        rows, stored = self.weight.shape[-2:]
        return rows, (stored * 32 // self.grid.bits if self.grid else stored)

    def rows(self, index: Any) -> "Matrix":
        parts = self.bias, self.scales, self.biases
        bias, scales, biases = (None if part is None else part[index] for part in parts)
        return Matrix(self.weight[index], bias, self.grid, scales, biases, self.input_grid)


@dataclass(frozen=True, eq=False)
class Heads(Operand):
    """How the output of a merged q/k/v projection becomes attention heads.

    `rope` is the model's own function. `frequencies` (radians per position, one for each pair of
    channels) and `magnitude` describe it to the kernels, when it is of the usual half-split kind.
    """

    queries: int
    keys: int
    size: int
    interleaved: bool = False  # q, k, v of head 0, then those of head 1
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    rope: Callable[..., mx.array] | None = None
    frequencies: mx.array | None = None
    magnitude: float = 1.0


SEGMENT = 128  # packed tokens that share an offset


@dataclass(frozen=True)
class Tokens:
    """A layer's cached keys, or its values. Each array starts with the axes (batch, heads).

    A packed token x is held as `((x - offset) * multiplier) @ H`, with a Hadamard block for each
    group. The buffers may have room for more than `length`.
    """

    precise: mx.array  # (..., tokens, size): the first few and the latest, as they came
    packed: Matrix  # (..., capacity, size): all between those
    offsets: mx.array  # (..., capacity / SEGMENT, size)
    multiplier: mx.array  # (..., 1, size)
    length: int

    @property
    def grid(self) -> Grid:
        assert self.packed.grid is not None
        return self.packed.grid

    def span(self, start: int, end: int) -> Matrix:
        return self.packed.rows((..., slice(start, end), slice(None)))


def output_width(x: mx.array, before: Prologue) -> int:
    """The width of `x` once it has been through `before`."""
    gated = isinstance(before, Activation) and before.gated
    return x.shape[-1] // 2 if gated else x.shape[-1]
