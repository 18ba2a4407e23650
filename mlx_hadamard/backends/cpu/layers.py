"""A decoder layer's instructions as the structs that `decode.c` interprets.

C trusts every size that it is given, so each is checked here.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from ...kernels import Activation, Clamped, Projection
from ...kernels.cpu import structs
from ...kernels.cpu.buffers import Pins, address
from ...program import ops

Operand = tuple[Any, int]  # an instruction's struct or its address, and the width of its result
_STRIDE_NAMES = {"cell_scales": "scales"}  # where C's name for a tensor is another


class _NotInC(Exception):
    pass


def _need(condition: object) -> None:
    if not condition:
        raise _NotInC


def _projection(own: Projection, width: int) -> Any:
    matrix, before, rotation = own.matrix, own.before, own.rotation
    columns, rounding = matrix.shape[1], matrix.input_scheme
    _need(structs.readable(matrix) and not (rounding and rounding.minifloat))
    _need(width == columns * (1 + (isinstance(before, Activation) and before.gated)))
    _need(structs.fits(width, before, rotation))
    return structs.projection(own)


def _gating(function: Activation | Clamped | None, head: int = 0) -> Any:
    if isinstance(function, Clamped):
        return structs.Gating(slope=function.slope, limit=function.limit)
    return structs.Gating(structs.prologue(function and replace(function, gated=False))[1], head)


def _by_expert(x: mx.array) -> tuple[mx.array, int]:
    """A stack, and the bytes between its experts. A slice of a joined stack is not copied."""
    mx.eval(x, ends := [x[:1], x[-1:]])
    try:
        first, last = map(address, ends)
    except TypeError:
        return _by_expert(mx.contiguous(x))
    return x, (last - first) // max(len(x) - 1, 1)


class _Lowering:
    """Each method takes an instruction's op, and the widths of its inputs."""

    def __init__(self) -> None:
        self.pin = Pins()
        self.held: list[object] = []

    def linear(self, op: ops.Linear, x: int, residual: int) -> Operand:
        _need(residual in (0, rows := op.projection.matrix.shape[0]))
        return _projection(op.projection, x), rows

    def concatenate(self, _: ops.Concatenate, *parts: int) -> Operand:
        return None, sum(parts)

    def attend(self, op: ops.Attend, qkv: int) -> Operand:
        own, heads = op.attention, op.attention.heads
        _need(qkv == heads.width)
        struct = structs.Attention(structs.heads(heads), own.scale, own.softcap)
        return struct, heads.queries * heads.size

    def recur(self, op: ops.Recur, *projected: int) -> Operand:
        _need(structs.delta_rule_fits(rule := op.rule, projected))
        return structs.delta_rule(rule), rule.log_rates.size * rule.norm.gain.size

    def gate(self, op: ops.Gate, gate: int, up: int) -> Operand:
        head = op.head_size
        _need(gate >= 2 * up and not up % head and not op.function if head else gate == up)
        return _gating(op.function, head), up

    def normed_sum(self, op: ops.NormedSum, x: int, residual: int) -> Operand:
        factor = mx.array(1.0) if op.norm.sum_factor is None else op.norm.sum_factor
        _need(op.norm.gain.size == x and residual in (0, x) and factor.size == 1)
        return structs.NormedSum(structs.norm(op.norm), factor.item()), x

    def route(self, op: ops.Route, logits: int) -> Operand:
        own = op.routing
        _need(own.chosen <= logits and (own.scales is None or own.scales.size == logits))
        self._routing = structs.Routing(self.pin(own.scales), logits, own.chosen, own.among_all)
        return self._routing, 2 * own.chosen

    def _stack(self, own: Projection, width: int) -> Any:
        """Its arrays get the dtypes that C reads, so that the first expert's are views of them."""
        stack, strides = own.matrix, {}
        tensors = stack.tensors | ({} if stack.bias is None else {"bias": stack.bias})
        for name, x in tensors.items():
            _need(len(x) == self._routing.experts and name != "positions")
            x = x.astype(mx.float32) if name in ("bias", "output_scales") else x
            x = x.astype(tensors["scales"].dtype) if name == "biases" else x
            tensors[name], strides[_STRIDE_NAMES.get(name, name)] = _by_expert(x)
        first = stack.with_tensors(tensors, bias=tensors.get("bias")).rows(0)
        self.held.append(first)  # its views keep the whole of each buffer
        return structs.Stack(_projection(replace(own, matrix=first), width), **strides)

    def experts(self, op: ops.Experts, x: int, route: int) -> Operand:
        inner, experts, chosen = op.gate.matrix.shape[0], self._routing.experts, route // 2
        _need(op.up.matrix.shape[0] == inner and op.down.matrix.shape[0] == x)
        stacks = self._stack(op.gate, x), self._stack(op.up, x), self._stack(op.down, inner)
        return structs.Mixture(*stacks, _gating(op.function), experts, chosen), chosen * x

    def combine(self, _: ops.Combine, results: int, route: int, *rest: int) -> Operand:
        width = 2 * results // route
        _need(rest[0] in (0, width) and rest[1:] in ((), (width, 1)))
        return None, width


_OPERANDS: dict[type, Callable[..., Operand]] = {
    ops.Linear: _Lowering.linear,
    ops.Concatenate: _Lowering.concatenate,
    ops.Attend: _Lowering.attend,
    ops.Recur: _Lowering.recur,
    ops.Gate: _Lowering.gate,
    ops.NormedSum: _Lowering.normed_sum,
    ops.Route: _Lowering.route,
    ops.Experts: _Lowering.experts,
    ops.Combine: _Lowering.combine,
}


@dataclass(frozen=True)
class Lowered:
    address: int
    widths: list[int]  # of each value
    held: object  # all that the struct at `address` points to


def lower(layer: ops.Layer, width: int, layer_input: int) -> Lowered | None:
    """For a stream and a layer's own input of these widths. None if C cannot run it."""
    lowering, widths, instructions = _Lowering(), [0, width, layer_input], []
    try:
        for op, inputs in layer.instructions:
            _need(len(inputs) <= structs.MOST_INPUTS)
            struct, result = _OPERANDS[type(op)](lowering, op, *(widths[at] for at in inputs))
            lowering.held.append(struct)
            widths.append(result)
            operand = ctypes.addressof(struct) if isinstance(struct, ctypes.Structure) else struct
            instructions.append(structs.Instruction(operand, [*_OPERANDS].index(type(op)), inputs))
        _need(widths[-1] == width)
    except _NotInC:
        return None
    lowering.pin.detach()
    arrays = (
        (structs.Instruction * len(instructions))(*instructions),
        (ctypes.c_int64 * len(widths))(*widths),
    )
    whole = structs.DecoderLayer(*map(ctypes.addressof, arrays), len(instructions), layer.mixer_at)
    return Lowered(ctypes.addressof(whole), widths, (whole, arrays, lowering))
