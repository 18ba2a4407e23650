"""The operands as the C structs of `src/kernels.h`, field for field."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_uint64, c_void_p
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from ...model_file.transform import activation_steps
from ...model_file.trellis import TrellisLayout, band_table
from ..operands import (
    MLX_MODES,
    Activation,
    CachedTokens,
    DeltaRule,
    Heads,
    Matrix,
    Minifloat,
    Norm,
    Operand,
    Projection,
    Prologue,
    Rotation,
    Scheme,
    stored_order,
)
from .buffers import Pins

DTYPES = {mx.float32: 0, mx.float16: 1, mx.bfloat16: 2}
MOST_INPUTS = 5  # of an instruction
_FUNCTIONS = ("silu", "gelu", "gelu_tanh")

Kind = TypeVar("Kind", bound=Operand)
_STRUCTS: dict[str, Any] = {}


def _struct(name: str, *runs: tuple[Any, str]) -> Any:
    """Each run is a type, and the names of the neighbouring fields that have it."""
    fields = [(field, kind) for kind, names in runs for field in names.split()]
    # Without slots, ctypes would take a misspelt keyword for a new attribute.
    _STRUCTS[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return _STRUCTS[name]


_Norm = _struct("norm", (c_void_p, "gain shift"), (c_float, "eps"), (c_bool, "centred"))
_Rotation = _struct("rotation", (c_void_p, "multiplier"), (c_int64, "block"))
_Activation = _struct("activation", (c_int, "function"), (c_bool, "gated"))
_Rounding = _struct("rounding", (c_int64, "group"), (c_float, "largest steps"))
_Levels = _struct("level_set", (c_float, "largest smallest_normal relative_step"))
_Matrix = _struct(
    "matrix",
    (c_void_p, "weight scales biases bias levels scale_values"),
    (c_int64, "rows columns bits group"),
    (c_int, "dtype"),
    (c_void_p, "input trellis"),
)
_Trellis = _struct("trellis", (c_void_p, "bands output_scales order"), (c_bool, "mixed"))
TrellisJob = _struct(
    "trellis_job",
    (c_void_p, "weight carried feedback scales values rings errors"),
    (c_int64, "columns words window matrix_bands"),
)
DrawingJob = _struct(
    "drawing", (c_uint64, "seed"), (c_int64, "top_k"), (c_float, "temperature top_p min_p")
)
_Heads = _struct(
    "heads",
    (c_void_p, "query_norm key_norm frequencies"),
    (c_int64, "pairs queries keys size parts"),
    (c_float, "magnitude"),
    (c_bool, "interleaved gated values_normed"),
)
_Projection = _struct("projection", (c_void_p, "matrix norm activation rotation"))
Gating = _struct("gating", (c_void_p, "activation"), (c_int64, "head"), (c_float, "slope limit"))
Routing = _struct(
    "routing", (c_void_p, "scales"), (c_int64, "experts chosen"), (c_bool, "among_all")
)
Stack = _struct(
    "stack", (_Projection, "first"), (c_int64, "weight scales biases bias output_scales")
)
Mixture = _struct(
    "mixture", (Stack, "gate up down"), (Gating, "gating"), (c_int64, "experts chosen")
)
_DeltaRule = _struct(
    "delta_rule",
    (c_void_p, "taps log_rates step_biases norm"),
    (c_int64, "tap_count key_heads key_size value_heads value_size"),
)
Attention = _struct("attention", (c_void_p, "heads"), (c_float, "scale softcap"))
NormedSum = _struct("normed_sum", (c_void_p, "norm"), (c_float, "factor"))
Instruction = _struct(
    "instruction", (c_void_p, "operand"), (c_int64, "opcode"), (c_int64 * MOST_INPUTS, "inputs")
)
DecoderLayer = _struct(
    "decoder_layer", (c_void_p, "instructions widths"), (c_int64, "count mixer_at")
)
_View = _struct("view", (c_void_p, "data"), (c_int64, "batch head row"))
AttentionJob = _struct(
    "attention_job",
    (_View, "q k v mask"),
    (c_void_p, "y"),
    (c_int64, "batch queries keys length total size value_size"),
    (c_float, "scale softcap"),
    (c_bool, "causal"),
)
_CachedTokens = _struct("cached_tokens", (c_void_p, "packed precise offsets multiplier"))
PackedJob = _struct(
    "packed_job",
    (_CachedTokens, "keys values"),
    (c_void_p, "q y"),
    (c_int64, "rows length far near"),
    (c_float, "scale"),
)


def check_sizes(kernels: ctypes.CDLL) -> None:
    """Refuse a library whose structs differ from these, before it reads a wrong address."""
    for name, struct in _STRUCTS.items():
        if c_int64.in_dll(kernels, f"mh_sizeof_{name}").value != ctypes.sizeof(struct):
            raise OSError(f"the struct {name} has one size in C, and another in Python")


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
    gain, shift = pin(operand.gain), pin(operand.shift)
    return _Norm(gain=gain, shift=shift, eps=operand.eps, centred=operand.centred)


@_remembered
def rotation(operand: Rotation, pin: Pins) -> Any:
    return _Rotation(multiplier=pin(operand.multiplier), block=operand.block)


@_remembered
def heads(operand: Heads, pin: Pins) -> Any:
    return _Heads(
        query_norm=norm(operand.query_norm),
        key_norm=norm(operand.key_norm),
        frequencies=pin(operand.frequencies),
        pairs=0 if operand.frequencies is None else operand.frequencies.size,
        queries=operand.queries,
        keys=operand.keys,
        size=operand.size,
        magnitude=operand.magnitude,
        parts=operand.parts,
        interleaved=operand.interleaved,
        gated=operand.gated,
        values_normed=operand.values_normed,
    )


def delta_rule_fits(rule: DeltaRule, widths: tuple[int, ...]) -> bool:
    """Whether its own sizes agree, and those of the projections that it is given."""
    channels, heads = len(rule.taps), rule.log_rates.size
    main = channels + (values := heads * rule.norm.gain.size)
    return (
        channels == 2 * rule.key_heads * rule.key_size + values
        and rule.step_biases.size == heads
        and not heads % rule.key_heads
        and widths in ((main + 2 * heads,), (main, heads, heads))
    )


@_remembered
def delta_rule(operand: DeltaRule, pin: Pins) -> Any:
    return _DeltaRule(
        taps=pin(operand.taps.squeeze(2).T),
        log_rates=pin(operand.log_rates),
        step_biases=pin(operand.step_biases),
        norm=norm(operand.norm),
        tap_count=operand.taps.shape[1],
        key_heads=operand.key_heads,
        key_size=operand.key_size,
        value_heads=operand.log_rates.size,
        value_size=operand.norm.gain.size,
    )


def _minifloat_values(kind: Minifloat, bits: int) -> mx.array:
    exponent, mantissa = np.divmod(np.arange(2 ** (bits - 1)), 2**kind.mantissa_bits)
    significand = (exponent > 0) + mantissa / 2**kind.mantissa_bits
    magnitudes = significand * kind.smallest_normal * 2.0 ** np.maximum(exponent - 1, 0)
    return mx.array(np.concatenate([magnitudes, -magnitudes]), mx.float32)


@functools.cache
def _rounding(operand: Scheme) -> Any:
    largest, steps = activation_steps(operand.bits)
    return _Rounding(group=operand.group_size, largest=largest, steps=steps)


def rounding(operand: Scheme | None) -> int | None:
    """C rounds activations only to whole numbers."""
    return None if operand is None or operand.minifloat else ctypes.addressof(_rounding(operand))


def _trellis_packing(operand: Matrix, layout: TrellisLayout, pin: Pins) -> dict[str, Any]:
    scales = operand.parts["cell_scales"]
    trellis = operand.memo["trellis"] = _Trellis(
        bands=pin(band_table(layout.runs), None),
        output_scales=pin(operand.parts["output_scales"]),
        order=pin(stored_order(operand), mx.int32),
        mixed=layout.mixed,
    )
    return {
        "scales": pin(scales, None),
        "dtype": DTYPES[scales.dtype],
        "group": layout.group_size,
        "trellis": ctypes.addressof(trellis),
    }


def _packing(operand: Matrix, pin: Pins) -> dict[str, Any]:
    """The fields of a matrix that depend on its codec."""
    scheme = operand.scheme
    if scheme is None:
        return {"dtype": DTYPES[operand.weight.dtype]}
    if layout := operand.trellis:
        return _trellis_packing(operand, layout, pin)
    scales = operand.parts["scales"]
    fields = {"bits": scheme.bits, "group": scheme.group_size, "scales": pin(scales, None)}
    if scheme.minifloat is None:
        biases = pin(operand.parts["biases"], scales.dtype)
        return fields | {"biases": biases, "dtype": DTYPES[scales.dtype]}
    if scheme.mode == "nvfp4":
        scale_values = mx.from_fp8(mx.arange(256).astype(mx.uint8), mx.float32)
    else:
        scale_values = mx.array(np.ldexp(1.0, np.minimum(np.arange(256), 254) - 127), mx.float32)
    levels = _minifloat_values(scheme.minifloat, scheme.bits)
    return fields | {"levels": pin(levels), "scale_values": pin(scale_values)}


def readable(operand: Matrix) -> bool:
    """Whether the C kernels know the matrix's codec, or if it is dense its dtype."""
    if operand.scheme is None:
        return operand.weight.dtype in DTYPES
    return operand.mode in MLX_MODES or operand.trellis is not None


@_remembered
def matrix(operand: Matrix, pin: Pins) -> Any:
    rows, columns = operand.shape
    return _Matrix(
        weight=pin(operand.weight, None),
        bias=pin(operand.bias),
        rows=rows,
        columns=columns,
        input=rounding(operand.input_scheme),
        **_packing(operand, pin),
    )


@functools.cache
def _activation(operand: Activation) -> Any:
    return _Activation(function=_FUNCTIONS.index(operand.function), gated=operand.gated)


def fits(given: int, before: Prologue, rotation: Rotation | None) -> bool:
    """Whether these steps take rows of the `given` width."""
    width, odd = divmod(given, 2 if isinstance(before, Activation) and before.gated else 1)
    if odd or (isinstance(before, Norm) and before.gain.size != width):
        return False
    return not rotation or (rotation.multiplier.size == width and not width % rotation.block)


def prologue(before: Prologue) -> tuple[int | None, int | None]:
    """The addresses of the norm and of the activation. At most one is there."""
    if isinstance(before, Activation):
        return None, ctypes.addressof(_activation(before))
    return norm(before), None


def projection(operand: Projection) -> Any:
    its_norm, activation = prologue(operand.before)
    return _Projection(
        matrix=matrix(operand.matrix),
        norm=its_norm,
        activation=activation,
        rotation=rotation(operand.rotation),
    )


def cached_tokens(operand: CachedTokens, pin: Pins) -> Any:
    return _CachedTokens(
        packed=matrix(operand.packed),
        precise=pin(operand.precise),
        offsets=pin(operand.offsets),
        multiplier=pin(operand.multiplier),
    )


@functools.cache
def level_set(operand: Scheme) -> Any:
    kind = operand.minifloat
    if kind is None:
        return ctypes.pointer(_Levels(largest=2**operand.bits - 1))
    step = 2.0**-kind.mantissa_bits
    return ctypes.pointer(
        _Levels(largest=kind.largest, smallest_normal=kind.smallest_normal, relative_step=step)
    )
