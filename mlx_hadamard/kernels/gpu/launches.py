"""For each kernel, the launch that computes an operation, or None if it does not fit the input."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from ...model_file.transform import activation_steps
from ..operands import (
    SEGMENT,
    Activation,
    CachedTokens,
    Clamped,
    Heads,
    Matrix,
    Norm,
    Projection,
    Prologue,
    Rotation,
    Scheme,
    output_width,
)
from .jit import Launch, is_cuda

_FLOATS = (mx.float32, mx.float16, mx.bfloat16)
FUNCTIONS = {"silu": 1, "gelu": 2, "gelu_tanh": 3}
_MOST_THREADS = 512
MOST_ITEMS = 8  # chunks of 8 values that a thread holds in registers
# Threads and items, by block. A warp that holds a whole block needs no shared memory.
_LARGE_BLOCKS = {512: (32, 2), 1024: (32, 4), 2048: (32, 8), 4096: (128, 4)}
_MOST_SHARED_BYTES = 80 << 10  # with the static arrays, within every card's since Ampere
_MATVEC_ROWS = 2  # of W, that a warp works on at once
_MATVEC_GROUPS = 256

Constants = dict[str, float]
Prepared = tuple[Constants, dict[str, mx.array]]  # the constants and inputs of prepare.h


class Opened(NamedTuple):
    """What an input opens, if it is a gate."""

    up: mx.array
    function: Activation | Clamped


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def prepare(
    x: mx.array,
    before: Prologue,
    rotation: Rotation | None,
    transposed: bool,
    scheme: Scheme | None,
) -> Prepared | None:
    width, block = output_width(x, before), rotation.block if rotation else 0
    norm = before if isinstance(before, Norm) else None
    activation = before if isinstance(before, Activation) else None
    if not x.size or x.dtype not in _FLOATS or width % 8 or x.shape[-1] % width:
        return None
    if rotation and (not 8 <= block <= 8 * _MOST_THREADS or width % block):
        return None
    if scheme and (scheme.minifloat or width % scheme.group_size):
        return None
    vectors = {
        "gain": norm.gain if norm else None,
        "shift": norm.shift if norm else None,
        "multiplier": rotation.multiplier if rotation else None,
    }
    inputs = {name: vector for name, vector in vectors.items() if vector is not None}
    if any(vector.shape != (width,) for vector in inputs.values()):
        return None
    constants = {
        "WIDTH": width,
        "NORM": 1 + norm.centred if norm else 0,
        "EPS": float(norm.eps) if norm else 0.0,
        "SHIFTED": "shift" in inputs,
        "ACTIVATION": FUNCTIONS[activation.function] if activation else 0,
        "GATED": bool(activation and activation.gated),
        "BLOCK": block,
        "BLOCK_SCALE": 1 / math.sqrt(block or 1),
        "TRANSPOSED": transposed,
        "ROUNDED": scheme.group_size if scheme else 0,
    }
    if scheme:
        constants["LARGEST"], constants["ROUNDING_STEPS"] = activation_steps(scheme.bits)
    return constants, {"x": x, **inputs}


def gating(function: Activation | Clamped | None) -> Constants:
    if isinstance(function, Clamped):
        return {"CLAMPED": True, "SLOPE": float(function.slope), "LIMIT": float(function.limit)}
    return {"ACTIVATION": FUNCTIONS[function.function] if function else 0}


def prepare_for(own: Projection, x: mx.array, opened: Opened | None = None) -> Prepared | None:
    prepared = prepare(x, own.before, own.rotation, False, own.matrix.input_scheme)
    if not prepared or not opened:
        return prepared
    return prepared[0] | gating(opened.function) | {"GATED": 2}, prepared[1] | {"opened": opened.up}


def transform(
    x: mx.array,
    before: Prologue,
    rotation: Rotation | None,
    transposed: bool,
    scheme: Scheme | None,
) -> Launch | None:
    if (prepared := prepare(x, before, rotation, transposed, scheme)) is None:
        return None
    constants, inputs = prepared
    rows, chunks = x.size // x.shape[-1], output_width(x, before) // 8
    block = rotation.block if rotation else 0
    if isinstance(before, Norm):  # a thread group takes a row, and its threads whole blocks
        unit = max(32, block // 8)
        threads = min(ceil_div(chunks, 4 * unit) * unit, _MOST_THREADS)
        items, groups = ceil_div(chunks, threads), rows
    else:
        threads, items = _LARGE_BLOCKS.get(block, (256, 2))
        groups = ceil_div(rows * chunks, threads * items)
    if items > MOST_ITEMS or groups * threads >= 2**31:
        return None
    constants |= {"THREADS": threads, "ITEMS": items, "RESIDUAL": False, "FACTOR": False}
    outputs = {"y": (*x.shape[:-1], 8 * chunks)}
    return Launch("transform.h", constants, inputs, outputs, x.dtype, groups)


def normed_sum(x: mx.array, norm: Norm, residual: mx.array | None) -> Launch | None:
    """On CUDA it has as many threads as a megakernel."""
    if (alone := transform(x, norm, None, False, None)) is None:
        return None
    if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
        return None
    constants = alone.constants | {"LIMIT": float(mx.finfo(x.dtype).max)}
    if is_cuda():
        constants |= {"THREADS": _MOST_THREADS, "ITEMS": ceil_div(x.shape[-1], 8 * _MOST_THREADS)}
    optional = {"residual": residual, "factor": norm.sum_factor}
    constants |= {name.upper(): array is not None for name, array in optional.items()}
    inputs = alone.inputs | {name: array for name, array in optional.items() if array is not None}
    return replace(alone, constants=constants, inputs=inputs)


def matvec(
    x: mx.array,
    matrix: Matrix,
    before: Prologue,
    rotation: Rotation | None,
    residual: mx.array | None,
) -> Launch | None:
    scheme, (outputs, width) = matrix.scheme, matrix.shape
    if scheme is None or scheme.mode != "affine" or not outputs:
        return None
    shape, shared_bytes = (*x.shape[:-1], outputs), 4 * (width + width // 32)
    prepared = prepare(x, before, rotation, False, matrix.input_scheme)
    if prepared is None or output_width(x, before) != width or shared_bytes > _MOST_SHARED_BYTES:
        return None
    if residual is not None and residual.shape != shape:
        return None
    constants, inputs = prepared
    constants |= {
        "THREADS": _MOST_THREADS,
        "ITEMS": ceil_div(width // 8, _MOST_THREADS),
        "ROWS": _MATVEC_ROWS,
        "BITS": scheme.bits,
        "GROUP_SIZE": scheme.group_size,
        "BIASED": matrix.bias is not None,
        "RESIDUAL": residual is not None,
    }
    optional = {"bias": matrix.bias, "residual": residual}
    inputs |= matrix.tensors
    inputs |= {name: array for name, array in optional.items() if array is not None}
    needed = ceil_div(outputs, _MATVEC_ROWS * _MOST_THREADS // 32)
    sharing = ceil_div(needed, ceil_div(needed, _MATVEC_GROUPS))
    return Launch(
        "matvec.cu",
        constants,
        inputs,
        outputs={"y": shape},
        dtype=x.dtype,
        groups=sharing * (x.size // x.shape[-1]),
        scalars={"sharing": sharing},
        shared_bytes=shared_bytes,
    )


def unpack(matrix: Matrix, dtype: mx.Dtype) -> Launch | None:
    scheme, (rows, width) = matrix.scheme, matrix.shape
    if scheme is None or scheme.mode != "affine" or not rows:
        return None
    constants: Constants = {
        "THREADS": 256,
        "ITEMS": 4,
        "BITS": scheme.bits,
        "GROUP_SIZE": scheme.group_size,
    }
    groups = ceil_div(rows * width, 8 * 256 * 4)
    return Launch("unpack.cu", constants, matrix.tensors, {"y": (rows, width)}, dtype, groups)


@functools.lru_cache(maxsize=4)
def _one_offset(offset: int) -> mx.array:
    return mx.array([offset], mx.int32)  # every layer of a step asks for the same one


def offsets_of(offset: int | mx.array) -> mx.array:
    return _one_offset(offset) if isinstance(offset, int) else offset.astype(mx.int32).reshape(-1)


def head_inputs(qkv: mx.array, heads: Heads) -> tuple[Constants, dict[str, mx.array]] | None:
    """The constants and inputs of turn_head.h."""
    query_norm, key_norm, frequencies = heads.query_norm, heads.key_norm, heads.frequencies
    if not qkv.size or qkv.dtype not in _FLOATS or qkv.shape[-1] != heads.width:
        return None
    if not heads.rope_is_described:
        return None
    inputs, key_norm = {"qkv": qkv}, query_norm if heads.parts == 1 else key_norm
    if query_norm and key_norm and query_norm.eps == key_norm.eps and not query_norm.centred:
        inputs |= {"query_gain": query_norm.gain, "key_gain": key_norm.gain}
    elif query_norm or key_norm:
        return None
    if frequencies is not None:
        inputs["frequencies"] = frequencies
    constants = {
        "QUERIES": heads.queries,
        "KEYS": heads.keys,
        "SIZE": heads.size,
        "INTERLEAVED": heads.interleaved,
        "GATED_HEADS": heads.gated,
        "PARTS": heads.parts,
        "VALUES_NORMED": heads.values_normed,
        "NORMED": query_norm is not None,
        "EPS": float(query_norm.eps) if query_norm else 0.0,
        "PAIRS": 0 if frequencies is None else frequencies.size,
        "MAGNITUDE": float(heads.magnitude),
    }
    return constants, inputs


def split_heads(qkv: mx.array, heads: Heads, offsets: mx.array) -> Launch | None:
    batch, length, _ = qkv.shape
    if (
        heads.parts == 1
        or offsets.size not in (1, batch)
        or not (described := head_inputs(qkv, heads))
    ):
        return None
    constants = described[0] | {"THREADS": 128, "OFFSET_PER_ROW": offsets.size > 1}
    inputs = described[1] | ({} if heads.frequencies is None else {"offsets": offsets})
    counts = {"q": heads.queries, "k": heads.keys, "v": heads.keys}
    outputs = {name: (batch, n, length, heads.size) for name, n in counts.items()}
    groups = ceil_div(batch * length * sum(counts.values()), 4)
    return Launch("split_heads.h", constants, inputs, outputs, qkv.dtype, groups)


def packed_inputs(keys: CachedTokens, values: CachedTokens) -> dict[str, mx.array]:
    return {
        "keys": keys.precise,
        "values": values.precise,
        "key_codes": keys.packed.weight,
        "key_scales": keys.packed.parts["scales"],
        "key_biases": keys.packed.parts["biases"],
        "key_offsets": keys.offsets,
        "key_multiplier": keys.multiplier,
        "value_codes": values.packed.weight,
        "value_scales": values.packed.parts["scales"],
        "value_biases": values.packed.parts["biases"],
        "value_offsets": values.offsets,
        "value_multiplier": values.multiplier,
    }


def attend_packed(
    q: mx.array, keys: CachedTokens, values: CachedTokens, lengths: mx.array, scale: float
) -> list[Launch] | None:
    (batch, queries, length, size), (_, heads, near, _) = q.shape, keys.precise.shape
    sharing, block = queries // heads, keys.scheme.group_size
    if length != 1 or near > SEGMENT or keys.length % 16 or size > _MOST_THREADS:
        return None
    if not keys.precise.shape == values.precise.shape == (batch, heads, near, size):
        return None
    if 4 * sharing * (size + SEGMENT + 2) > 32 << 10:  # a Metal thread group's memory
        return None
    constants = {
        "THREADS": SEGMENT,
        "QUERIES": sharing,  # of one key head
        "SIZE": size,
        "BLOCK": block,
        "BLOCK_SCALE": 1 / math.sqrt(block),
        "KEY_BITS": keys.scheme.bits,
        "VALUE_BITS": values.scheme.bits,
        "SCALE": float(scale),
    }
    inputs = {"q": q, "lengths": lengths} | packed_inputs(keys, values)
    slots = batch * queries, ceil_div(keys.length, SEGMENT) + 1
    outputs = {"means": (*slots, size), "tops": slots, "masses": slots}
    groups = batch * heads * slots[1]
    first = Launch("attend_packed.h", constants, inputs, outputs, mx.float32, groups)
    inputs, whole = dict(zip(outputs, first.promised, strict=True)), (batch, 1, queries * size)
    constants = {"THREADS": size, "SIZE": size}
    return [first, Launch("join_parts.h", constants, inputs, {"y": whole}, q.dtype, slots[0])]


def sweep(arrays: tuple[mx.array, ...], scheme: Scheme) -> Launch:
    names = "weight", "carried", "feedback", "pivots", "scales", "biases"
    (rows, columns), kind = arrays[0].shape, scheme.minifloat
    constants = {
        "THREADS": 32 * ceil_div(arrays[-1].shape[1], 32),
        "COLUMNS": columns,
        "MINIFLOAT": kind is not None,
        "LARGEST": kind.largest if kind else 2.0**scheme.bits - 1,
        "SMALLEST": kind.smallest_normal if kind else 0.0,
        "RELATIVE_STEP": 2.0**-kind.mantissa_bits if kind else 0.0,
    }
    inputs = dict(zip(names, arrays, strict=True))
    outputs = dict.fromkeys(("levels", "errors"), arrays[0].shape) | {"choices": (rows,)}
    return Launch("sweep.h", constants, inputs, outputs, mx.float32, rows)
