"""What the kernels take besides plain arrays."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import mlx.core as mx

from ..model_file.trellis import TrellisLayout

Mask = mx.array | str | None


@dataclass(frozen=True)
class Minifloat:
    """A sign-magnitude float without infinities."""

    mantissa_bits: int
    smallest_normal: float
    largest: float


E2M1 = Minifloat(1, 1.0, 6.0)
E4M3 = Minifloat(3, 2.0**-6, 448.0)


# The formats that MLX's own operations read, with their levels. Affine levels are whole numbers.
MLX_MODES = {"affine": None, "mxfp4": E2M1, "nvfp4": E2M1, "mxfp8": E4M3}


@dataclass(frozen=True)
class Scheme:
    """How a matrix or an activation is quantized. `mode` is the name of a codec."""

    bits: int
    group_size: int  # neighbouring columns that share a scale
    mode: str = "affine"

    @property
    def minifloat(self) -> Minifloat | None:
        """The levels, or None if they are the integers from 0 to 2**bits - 1."""
        if self.mode not in MLX_MODES:
            raise ValueError(f"The {self.mode!r} codec is not one of MLX's formats.")
        return MLX_MODES[self.mode]


@dataclass(frozen=True)
class TrellisScheme(Scheme):
    """The scheme of one trellis matrix. Its `bits` are the mean, rounded."""

    layout: TrellisLayout = field(kw_only=True)

    @classmethod
    def of(cls, layout: TrellisLayout) -> "TrellisScheme":
        words = sum(run.bands * run.words for run in layout.runs)
        bits = round(words / 2 / sum(run.bands for run in layout.runs))
        return cls(bits, layout.group_size, "trellis", layout=layout)


@dataclass(frozen=True, eq=False)
class Operand:
    """Arrays that outlive a call. A back end keeps its own form of them in `memo`."""

    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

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
    sum_factor: mx.array | None = None  # only for `normed_sum`


@dataclass(frozen=True)
class Activation:
    """`f(x)`, or `f(gate) * up` for an input that is `gate` and `up` side by side."""

    function: Literal["silu", "gelu", "gelu_tanh"]
    gated: bool


Prologue = Norm | Activation | None


@dataclass(frozen=True, eq=False)
class Matrix(Operand):
    """A linear layer's weights, (outputs, inputs): dense, or packed by `scheme`.

    For `expert_linear`, every array has one more axis in front.
    """

    weight: mx.array
    _: KW_ONLY
    scheme: Scheme | None = None
    parts: Mapping[str, mx.array] = field(default_factory=dict)  # the codec's other tensors
    bias: mx.array | None = None
    input_scheme: Scheme | None = None  # its input is rounded by this, after any transform

    @property
    def shape(self) -> tuple[int, int]:
        rows, stored = self.weight.shape[-2:]
        if isinstance(self.scheme, TrellisScheme):
            return self.scheme.layout.rows, stored
        return rows, (stored * 32 // self.scheme.bits if self.scheme else stored)

    @property
    def mode(self) -> str | None:
        return self.scheme.mode if self.scheme else None

    @property
    def trellis(self) -> TrellisLayout | None:
        return self.scheme.layout if isinstance(self.scheme, TrellisScheme) else None

    @property
    def tensors(self) -> dict[str, mx.array]:
        """All that holds the weights, by the last part of its name in a checkpoint."""
        return {"weight": self.weight, **self.parts}

    def with_tensors(self, tensors: Mapping[str, mx.array], **changes: Any) -> "Matrix":
        parts = {name: tensors[name] for name in self.parts}
        return replace(self, weight=tensors["weight"], parts=parts, **changes)

    def rows(self, index: Any) -> "Matrix":
        """Part of the first axis: experts, or rows in a format that stores each by itself."""

        def part(x: mx.array) -> mx.array:  # in MLX a slice is a view, but an integer makes a copy
            return x[index : index + 1].squeeze(0) if isinstance(index, int) else x[index]

        tensors = {name: part(x) for name, x in self.tensors.items()}
        return self.with_tensors(tensors, bias=None if self.bias is None else part(self.bias))


def stored_order(matrix: Matrix) -> mx.array | None:
    """The row that is stored at each position, if a trellis matrix is reordered."""
    if "positions" in matrix.parts and "order" not in matrix.memo:
        matrix.memo["order"] = mx.argsort(matrix.parts["positions"])
    return matrix.memo.get("order")


def affine_matrix(scheme: Scheme, weight: mx.array, scales: mx.array, biases: mx.array) -> Matrix:
    """The three arrays are in the order in which `mx.quantize` gives them."""
    return Matrix(weight, scheme=scheme, parts={"scales": scales, "biases": biases})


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
    gated: bool = False  # each query head is followed by the gate of its output
    parts: int = 3  # of q, k and v. With 2, the keys' projection is the values' too.
    values_normed: bool = False  # like the keys, but without a gain

    @property
    def width(self) -> int:
        return (self.queries * (1 + self.gated) + self.keys * (self.parts - 1)) * self.size

    @property
    def rope_is_described(self) -> bool:
        return self.rope is None or self.frequencies is not None

    @property
    def usual(self) -> bool:
        return self.parts == 3 and not self.gated and not self.values_normed


@dataclass(frozen=True)
class Projection:
    """One `linear` operation: a norm or an activation, the transform, and a matmul."""

    before: Prologue
    rotation: Rotation | None
    matrix: Matrix


@dataclass(frozen=True, eq=False)
class Table(Operand):
    """A layer's weights, with what only an embedding or a head has, whose rows are tokens'."""

    matrix: Matrix
    rotation: Rotation | None = None
    hot: tuple[mx.array, Matrix] | None = None  # some rows in rising order, and what each lost
    mean: mx.array | None = None  # that was taken from every row, before the rotation


@dataclass(frozen=True)
class Clamped:
    """gpt-oss's gating: `gate * sigmoid(slope * gate) * (up + 1)`, with both held to `limit`."""

    slope: float
    limit: float


@dataclass(frozen=True, eq=False)
class Routing:
    """A token's `chosen` experts are weighted by a softmax over them, or `among_all`."""

    chosen: int
    among_all: bool
    scales: mx.array | None = None  # for each expert


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaRule(Operand):
    """What a gated delta net has besides its linear layers."""

    key_heads: int
    key_size: int
    taps: mx.array  # (channels, taps, 1), of the convolution over q, k and v
    log_rates: mx.array  # of each value head's decay
    step_biases: mx.array
    norm: Norm

    def state_shapes(self, batch: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the recent inputs, and of the heads' matrices."""
        (channels, taps, _), heads = self.taps.shape, self.log_rates.size
        return (batch, taps - 1, channels), (batch, heads, self.norm.gain.size, self.key_size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention:
    heads: Heads
    scale: float
    softcap: float = 0.0
    sinks: mx.array | None = None


MOST_STEP_TOKENS = 8  # of each sequence, in a decoding step
SORTED_FROM = 64  # choices of an expert. With fewer, sorting them costs more than it saves
# A packed cache keeps the FIRST tokens precise, and the RECENT ones, until a STEP more have come.
FIRST, RECENT, STEP = 4, 12, 32
MOST_PRECISE = FIRST + RECENT + STEP
SEGMENT = 128  # packed tokens that share an offset
CLIP = 0.35  # of a step between levels, given up at each end of a group's range
RANGE_DTYPE = mx.bfloat16


@dataclass(frozen=True)
class CachedTokens:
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
    def scheme(self) -> Scheme:
        assert self.packed.scheme is not None
        return self.packed.scheme

    def span(self, start: int, end: int) -> Matrix:
        return self.packed.rows((..., slice(start, end), slice(None)))


def output_width(x: mx.array, before: Prologue) -> int:
    """The width of `x` once it has been through `before`."""
    gated = isinstance(before, Activation) and before.gated
    return x.shape[-1] // 2 if gated else x.shape[-1]
