"""The operations of a program. `interpreter.py` says what each computes.

A decoder layer is a list of instructions in static single assignment: each names earlier values
by number, and its result is the next value. The last is the layer's output.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..kernels import (
    Activation,
    Attention,
    Clamped,
    DeltaRule,
    Norm,
    Operand,
    Projection,
    Prologue,
    Routing,
)
from .pools import Pool

# The values that a layer starts with: an input that is left out, the residual stream, and what an
# embedding of the layer's own gives.
NONE, STREAM, LAYER_INPUT = range(3)
FIRST_RESULT = 3


@dataclass(frozen=True)
class Linear:
    """(x, residual). One matmul, of one or several linear layers that are stacked."""

    projection: Projection


@dataclass(frozen=True, eq=False)
class Call:
    """(x, residual). The outputs of modules, side by side. They may be adapters, or a user's."""

    before: Prologue
    modules: tuple[nn.Module, ...]


@dataclass(frozen=True)
class Concatenate:
    """(*parts), of linear layers whose formats do not stack."""


@dataclass(frozen=True)
class Attend:
    """(qkv). It appends to the layer's cache."""

    attention: Attention


@dataclass(frozen=True)
class Recur:
    """(*projected). A gated delta net, whose state is the layer's cache."""

    rule: DeltaRule


@dataclass(frozen=True)
class Gate:
    """(gate, up), as `kernels.gated`."""

    function: Activation | None
    head_size: int = 0


@dataclass(frozen=True)
class NormedSum:
    """(x, residual)."""

    norm: Norm


@dataclass(frozen=True)
class Route:
    """(logits). Its value is a pair: the chosen experts' weights, and their indices."""

    routing: Routing


@dataclass(frozen=True, kw_only=True)
class Experts:
    """(x, route). What each chosen expert makes of its token: (batch, length, chosen, width)."""

    gate: Projection
    up: Projection
    function: Activation | Clamped
    down: Projection


@dataclass(frozen=True)
class Combine:
    """(results, route, residual, a shared expert's result, the logit of its weight)."""


@dataclass(frozen=True)
class MPSGraphGelu:
    """(x)."""

    gated: bool


Op = (
    Linear
    | Call
    | Concatenate
    | Attend
    | Recur
    | Gate
    | NormedSum
    | Route
    | Experts
    | Combine
    | MPSGraphGelu
)


class Instruction(NamedTuple):
    op: Op
    inputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Layer(Operand):
    """One instruction mixes tokens. Of the values before it, those after it read only its first."""

    instructions: tuple[Instruction, ...]
    window: int | None = None  # of its attention
    kv_source: int | None = None  # the layer whose keys and values it reads, having none
    shares_kv: bool = False
    pool: Pool | None = None

    @cached_property
    def mixer_at(self) -> int:
        (at,) = (n for n, x in enumerate(self.instructions) if isinstance(x.op, Attend | Recur))
        return at

    @cached_property
    def mixer(self) -> Attend | Recur:
        op = self.instructions[self.mixer_at].op
        assert isinstance(op, Attend | Recur)
        return op

    @cached_property
    def traceable(self) -> bool:
        """Whether it only builds MLX's graph. A module may do more, and MPSGraph waits."""
        return not any(isinstance(x.op, Call | MPSGraphGelu) for x in self.instructions)


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerInputs:
    """An embedding for each layer, mixed with a projection of the stream, as in Gemma 4."""

    table: nn.Module
    projection: nn.Module
    norm: nn.Module


class QueryGrowth(NamedTuple):
    """Queries are scaled by 1 + `rate` * log(1 + position // `period`), as in Ministral 3."""

    rate: float
    period: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Embedding:
    """All that follows from the tokens and their positions."""

    table: nn.Module
    scale: float | None = None
    positions: nn.Module | None = None
    layer_inputs: LayerInputs | None = None
    query_growth: QueryGrowth | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Head:
    norm: nn.Module
    plain_norm: Norm | None  # what that computes, unless a user has changed it
    linear: nn.Module  # the embedding's table, if it is `tied`
    tied: bool
    softcap: float | None = None

    @property
    def product(self) -> Callable[[mx.array], mx.array]:
        return self.linear.as_linear if self.tied else self.linear


@dataclass(frozen=True, eq=False)
class Program:
    embedding: Embedding
    layers: tuple[Layer, ...]
    head: Head
