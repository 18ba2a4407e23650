"""The operands as the C structs of the same names."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_void_p
from typing import TYPE_CHECKING, Any, TypeVar

import mlx.core as mx
import numpy as np

from ...portable import activation_steps
from ..operands import Activation, Grid, Heads, Matrix, Minifloat, Norm, Operand, Prologue, Rotation
from .buffers import Pins

if TYPE_CHECKING:
    from ..block import Block

DTYPES = {mx.float32: 0, mx.float16: 1, mx.bfloat16: 2}
_FUNCTIONS = ("silu", "gelu", "gelu_tanh")

Kind = TypeVar("Kind", bound=Operand)


def _struct(*types: Any) -> Any:
    fields = [(f"field{i}", kind) for i, kind in enumerate(types)]
    return type("Struct", (ctypes.Structure,), {"_fields_": fields})


_Norm = _struct(c_void_p, c_void_p, c_float, c_bool)
_Rotation = _struct(c_void_p, c_int64)
_Activation = _struct(c_int, c_bool)
_Matrix = _struct(*[c_void_p] * 6, *[c_int64] * 4, c_int, c_void_p)
_Rounding = _struct(c_int64, c_float, c_float)
_Heads = _struct(*[c_void_p] * 3, *[c_int64] * 4, c_float, c_bool)
_Block = _struct(*[c_void_p] * 19, c_float, c_float, c_bool)
_Grid = _struct(c_float, c_float, c_float)
AttentionJob = _struct(
    *[c_void_p, c_int64, c_int64, c_int64] * 4, c_void_p, *[c_int64] * 7, c_float, c_float, c_bool
)
PackedJob = _struct(*[c_void_p] * 10, *[c_int64] * 4, c_float)


def _remembered(make: Callable[[Kind, Pins], Any]) -> Callable[[Kind | None], int | None]:
    """The address of an operand's struct, made once. It lives as long as the operand."""

    def struct_address(operand: Kind | None) -> int | None:
        if operand is None:
            return None
        if "cpu" not in operand.memo:
            pin = Pins()
            struct = make(operand, pin)
            pin.detach()
            operand.memo.setdefault("cpu", (ctypes.addressof(struct), struct, pin))
        return operand.memo["cpu"][0]

    return struct_address


@_remembered
def norm(operand: Norm, pin: Pins) -> Any:
    return _Norm(pin(operand.gain), pin(operand.shift), operand.eps, operand.centred)


@_remembered
def rotation(operand: Rotation, pin: Pins) -> Any:
    return _Rotation(pin(operand.multiplier), operand.block)


@_remembered
def heads(operand: Heads, pin: Pins) -> Any:
    frequencies = operand.frequencies
    return _Heads(
        *(norm(operand.query_norm), norm(operand.key_norm), pin(frequencies)),
        *(0 if frequencies is None else frequencies.size, operand.queries, operand.keys),
        *(operand.size, operand.magnitude, operand.interleaved),
    )


def _minifloat_values(kind: Minifloat, bits: int) -> mx.array:
    exponent, mantissa = np.divmod(np.arange(2 ** (bits - 1)), 2**kind.mantissa_bits)
    significand = (exponent > 0) + mantissa / 2**kind.mantissa_bits
    magnitudes = significand * kind.smallest_normal * 2.0 ** np.maximum(exponent - 1, 0)
    return mx.array(np.concatenate([magnitudes, -magnitudes]), mx.float32)


@functools.cache
def _rounding(operand: Grid) -> Any:
    return _Rounding(operand.group_size, *activation_steps(operand.bits))


def rounding(operand: Grid | None) -> int | None:
    """C rounds activations only to whole numbers."""
    return None if operand is None or operand.minifloat else ctypes.addressof(_rounding(operand))


@_remembered
def matrix(operand: Matrix, pin: Pins) -> Any:
    layout, levels, scale_values = operand.grid, None, None
    floats = operand.weight if operand.scales is None else operand.scales
    if layout is not None and layout.minifloat is not None:
        levels = _minifloat_values(layout.minifloat, layout.bits)
        codes = mx.arange(256).astype(mx.uint8)
        powers = mx.array(np.ldexp(1.0, np.minimum(np.arange(256), 254) - 127), mx.float32)
        scale_values = mx.from_fp8(codes, mx.float32) if layout.mode == "nvfp4" else powers
    return _Matrix(
        *(pin(operand.weight, None), pin(operand.scales, None), pin(operand.biases, floats.dtype)),
        *(pin(operand.bias), pin(levels), pin(scale_values), *operand.shape),
        *((layout.bits, layout.group_size) if layout else (0, 0)),
        *(DTYPES.get(floats.dtype, 0), rounding(operand.input_grid)),
    )


@functools.cache
def _activation(operand: Activation) -> Any:
    return _Activation(_FUNCTIONS.index(operand.function), operand.gated)


def prologue(before: Prologue) -> tuple[int | None, int | None]:
    """The addresses of the norm and of the activation. At most one is there."""
    if isinstance(before, Activation):
        return None, ctypes.addressof(_activation(before))
    return norm(before), None


@_remembered
def block(operand: "Block", pin: Pins) -> Any:
    steps = [
        address
        for step in operand.projections or ()
        for address in (matrix(step.matrix), *prologue(step.before), rotation(step.rotation))
    ]
    norms = norm(operand.attention_post_norm), norm(operand.mlp_post_norm)
    return _Block(
        *steps, heads(operand.heads), *norms, operand.scale, operand.softcap, operand.parallel
    )


@functools.cache
def grid(operand: Grid) -> Any:
    kind = operand.minifloat
    if kind is None:
        return ctypes.pointer(_Grid(2**operand.bits - 1, 0, 0))
    step = 2.0**-kind.mantissa_bits
    return ctypes.pointer(_Grid(kind.largest, kind.smallest_normal, step))
