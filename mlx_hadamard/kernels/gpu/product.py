"""The launches that multiply a few tokens by a matrix on CUDA's tensor cores."""

import math
from typing import NamedTuple

import mlx.core as mx

from ..operands import Matrix, Norm, Prologue, Rotation, output_width
from . import cuda, nvrtc, trellis
from .jit import MEGAKERNEL_THREADS as THREADS
from .jit import Launch
from .launches import Constants, ceil_div, prepare

MOST_TOKENS = 16
_WARPS = THREADS // 32
_MOST_ITEMS = 8
_STATIC_BYTES = 13 << 10  # of shared memory, for arrays that a megakernel's instructions declare
_DEPTH = 2
_UNITS = 256, 128  # columns, by preference
_WIDEST_UNSTAGED = 8192  # beyond it, x is transformed once and not by every thread group


class _Codes(NamedTuple):
    constants: Constants
    inputs: dict[str, mx.array]
    slots: dict[int, int]  # the bytes of a unit, by its columns


def _code_bytes(columns: int, bits: int) -> int:
    return columns // 128 * (256 * bits + 64)


def _affine_slot(columns: int, bits: int, group_size: int, width: int) -> int:
    ranges = columns // group_size
    words = ranges // 2 + (ranges % 2 or width // group_size % 2) if bits < 16 else 0
    return _code_bytes(columns, bits) + 128 * words


def _codes(matrix: Matrix, dtype: mx.Dtype) -> _Codes | None:
    scheme, width = matrix.scheme, matrix.shape[1]
    if width % 32:
        return None
    if (layout := matrix.trellis) and matrix.parts["cell_scales"].dtype == dtype:
        constants, inputs = trellis.codes(matrix)
        read = max((15 * run.words + 16 * (run.words % 2)) // 32 + 2 for run in layout.runs)
        words = read + read % 2  # fewer variants
        return _Codes(
            constants | {"TRELLIS": True, "WORDS": words}, inputs, {128: words * 528 + 16}
        )
    if matrix.mode == "mxfp4":
        slots = {n: _code_bytes(n, 4) + 64 * (n // 128 + 1) for n in _UNITS}
        return _Codes(
            {"TRELLIS": False, "BITS": 4, "GROUP_SIZE": 32, "MXFP4": True}, matrix.tensors, slots
        )
    floats = matrix.parts.values() if scheme else [matrix.weight]
    if matrix.mode not in (None, "affine") or any(x.dtype != dtype for x in floats):
        return None
    bits, group_size = (scheme.bits, scheme.group_size) if scheme else (16, 32)
    slots = {n: _affine_slot(n, bits, group_size, width) for n in _UNITS}
    return _Codes({"TRELLIS": False, "BITS": bits, "GROUP_SIZE": group_size}, matrix.tensors, slots)


def _tiles(trellis: bool, tokens: int) -> tuple[int, int]:
    """The rows of a tile, and the most tiles that a thread group takes."""
    rows = 32 if trellis else 16
    return rows, 32 if tokens == 1 else 256 // rows


def _laid_bytes(trellis: int, tokens: int) -> int:
    """Of 128 columns of x, as lay_out.cu stores them."""
    return 16 * tokens * (16 + trellis * (17 if tokens == 1 else 1))


def _sharing_memory(codes: _Codes, width: int, tokens: int) -> tuple[Constants, int] | None:
    """How product.cu cuts up the columns, and the bytes of shared memory that it then takes."""
    coded, room = int(codes.constants["TRELLIS"]), cuda.shared_memory() - _STATIC_BYTES
    rows, most = _tiles(bool(coded), tokens)
    sums = 4 * tokens * rows * (most + _WARPS)
    for columns, slot in codes.slots.items():
        step, steps = columns // 128 * _laid_bytes(coded, tokens), ceil_div(width, columns)
        left = min(room // 3, room - sums - _WARPS * slot * (columns // 128))  # by a least ring
        if left < min(steps, _WARPS // 4) * step:
            continue
        phases = ceil_div(steps, left // step)
        steps = ceil_div(steps, phases)
        depth = min((room - sums - steps * step) // (_WARPS * slot), _DEPTH)
        constants: Constants = {"COLUMNS": columns, "STEPS": steps, "PHASES": phases}
        constants |= {"LAID_BYTES": steps * step, "SLOT_BYTES": slot, "DEPTH": depth}
        return constants, steps * step + _WARPS * depth * slot + sums
    return None


def product(
    x: mx.array,
    matrix: Matrix,
    before: Prologue,
    rotation: Rotation | None,
    residual: mx.array | None,
    experts: mx.array | None = None,
) -> list[Launch] | None:
    """`experts` has the leading axes of the result. Neighbouring ones may share a row of `x`."""
    (outputs, width), rows = matrix.shape, math.prod(x.shape[:-1])
    shape = (*(x.shape[:-1] if experts is None else experts.shape), outputs)
    if x.dtype not in (mx.float16, mx.bfloat16) or nvrtc.architecture() < 80:
        return None
    if output_width(x, before) != width or not outputs or (experts is None and rows > MOST_TOKENS):
        return None
    if (residual is not None and residual.shape != shape) or (rotation and rotation.block > 256):
        return None
    prepared = prepare(x, before, rotation, False, matrix.input_scheme)
    codes, count = _codes(matrix, x.dtype), math.prod(shape[:-1])
    together = 1 if experts is not None or rows == 1 else 8 * ceil_div(rows, 8)
    if not prepared or not codes or not (sharing := _sharing_memory(codes, width, together)):
        return None

    cut, shared_bytes = sharing
    padded = int(cut["PHASES"] * cut["STEPS"] * cut["COLUMNS"])
    staged = together > 1 or cut["PHASES"] > 1 or width > _WIDEST_UNSTAGED
    items = ceil_div(padded, 8 * THREADS) if isinstance(before, Norm) or not staged else 1
    if items > _MOST_ITEMS:
        return None
    common = {"THREADS": THREADS, "TOKENS": together, "TRELLIS": codes.constants["TRELLIS"]}
    common["LAID_BLOCK"] = _laid_bytes(bool(matrix.trellis), together) // 16
    constants, inputs = prepared[0] | common | {"ITEMS": items, "PADDED": padded}, prepared[1]
    launches = []
    if staged:
        room = ceil_div(rows, together), int(cut["PHASES"] * cut["LAID_BYTES"]) // 2
        groups = rows * ceil_div(padded, 8 * THREADS * items)
        launches.append(Launch("stage.cu", constants, inputs, {"staged": room}, x.dtype, groups))
        constants, inputs = common | {"WIDTH": width}, {"staged": launches[0].promised[0]}
    optional = {"bias": matrix.bias, "residual": residual, "experts": experts}
    constants |= codes.constants | cut | {"STAGED": staged, "REUSED": count // rows}
    constants["FEW_ROWS"] = outputs < 16 and not matrix.trellis
    constants |= {"EXPERTS": experts is not None, "BIASED": matrix.bias is not None}
    (tile, most), separate = _tiles(bool(matrix.trellis), together), count if together == 1 else 1
    tiles = ceil_div(outputs, tile)
    resident = max(cuda.multiprocessors() // separate, 1)
    share = ceil_div(tiles, resident * ceil_div(tiles, most * resident))
    last = Launch(
        "product.cu",
        constants | {"RESIDUAL": residual is not None},
        inputs | codes.inputs | {name: x for name, x in optional.items() if x is not None},
        outputs={"y": shape},
        dtype=x.dtype,
        groups=separate * ceil_div(tiles, share),
        scalars={"outputs": outputs, "tokens": count, "share": share},
        shared_bytes=shared_bytes,
    )
    return [*launches, last]
