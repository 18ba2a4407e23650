"""The launches that multiply a few tokens by a matrix, or by the experts that they have chosen."""

import math
from typing import NamedTuple

import mlx.core as mx

from ...operands import Matrix, Prologue, Rotation
from .. import cuda
from ..jit import MEGAKERNEL_THREADS as THREADS
from ..jit import Launch, Spread
from ..launches import MOST_ITEMS, Constants, Prepared, ceil_div, prepare
from .codes import Codes, codes_of

MOST_TOKENS = 16
LARGEST_BLOCK = 256
_WARPS = THREADS // 32
_STATIC_BYTES = 13 << 10  # of shared memory, for arrays that a megakernel's instructions declare
_DEPTH = 2
_WIDEST_UNSTAGED = 8192  # beyond it, x is transformed once and not by every thread group


class Picking(NamedTuple):
    """How product.cu finds the experts of each row of its result."""

    shape: tuple[int, ...]  # of those rows
    constants: Constants
    inputs: dict[str, mx.array]
    summed: int = 1  # experts in each


def _most_tiles(codes: Codes, tokens: int) -> int:
    """That a thread group takes."""
    return 32 if tokens == 1 else (512 if tokens < 8 else 256) // codes.tile


def _sharing_memory(
    codes: Codes, width: int, tokens: int, summed: int
) -> tuple[Constants, int] | None:
    """How product.cu cuts up the columns, and the bytes of shared memory that it then takes."""
    room = cuda.shared_memory() - _STATIC_BYTES
    sums = 4 * tokens * codes.tile * (_most_tiles(codes, tokens) + _WARPS)
    for columns, slot in codes.slots.items():
        step, steps = columns // 128 * codes.laid_bytes(tokens), ceil_div(width, columns)
        left = min(room // 3, room - sums - _WARPS * slot * (columns // 128))  # by a least ring
        if left < (summed * steps if summed > 1 else min(steps, _WARPS // 4)) * step:
            continue
        phases = ceil_div(steps, left // step)
        laid = (steps := ceil_div(steps, phases)) * step
        depth = min((room - sums - summed * laid) // (_WARPS * slot), _DEPTH)
        constants: Constants = {"COLUMNS": columns, "STEPS": steps, "PHASES": phases}
        constants |= {"LAID_BYTES": laid, "SLOT_BYTES": slot, "DEPTH": depth}
        return constants, summed * laid + _WARPS * depth * slot + sums
    return None


def prepared_product(
    prepared: Prepared | None, matrix: Matrix, residual: mx.array | None, picking: Picking | None
) -> list[Launch] | None:
    """Neighbouring rows of the result may share a row of the input."""
    (outputs, width), summed = matrix.shape, picking.summed if picking else 1
    if not prepared or prepared[0]["WIDTH"] != width or prepared[0]["BLOCK"] > LARGEST_BLOCK:
        return None
    x = prepared[1]["x"]
    rows, shape = math.prod(x.shape[:-1]), (*(picking.shape if picking else x.shape[:-1]), outputs)
    if (not picking and rows > MOST_TOKENS) or (residual is not None and residual.shape != shape):
        return None
    codes, count = codes_of(matrix, x.dtype), math.prod(shape[:-1])
    together = 1 if picking or rows == 1 else 1 << (rows - 1).bit_length()
    if not codes or not (sharing := _sharing_memory(codes, width, together, summed)):
        return None

    cut, shared_bytes = sharing
    steps, padded = int(cut["STEPS"]), int(cut["PHASES"] * cut["STEPS"] * cut["COLUMNS"])
    staged = together > 1 or cut["PHASES"] > 1 or width > _WIDEST_UNSTAGED
    whole_row = prepared[0]["NORM"] or not staged
    items = ceil_div(summed * padded, 8 * THREADS) if whole_row else 1
    if items > MOST_ITEMS or (staged and summed > 1):
        return None
    common = {"THREADS": THREADS, "SUMMED": summed} | codes.laying_out(together)
    constants, inputs = prepared[0] | common | {"ITEMS": items, "PADDED": padded}, prepared[1]
    launches = []
    if staged:
        room = ceil_div(rows, together), int(cut["PHASES"] * cut["LAID_BYTES"]) // 2
        groups = rows * ceil_div(padded, 8 * THREADS * items)
        launches.append(Launch("stage.cu", constants, inputs, {"staged": room}, x.dtype, groups))
        constants, inputs = common | {"WIDTH": width}, {"staged": launches[0].promised[0]}
    constants |= codes.constants | cut | {"STAGED": staged, "REUSED": count * summed // rows}
    constants |= {"EXPERTS": bool(picking), "RESIDENT": 1}
    constants |= {"RESIDUAL": residual is not None} | (picking.constants if picking else {})
    route = {"indices": mx.uint32, "weights": mx.float32} if "ROUTED" in constants else {}
    constants["X_IS_EARLY"] = x_is_early = bool(route) and not staged
    early = [*inputs] if x_is_early else []
    inputs = inputs | codes.inputs | (picking.inputs if picking else {})
    separate, tiles = count if together == 1 else 1, ceil_div(outputs, codes.tile)
    # Units for a group. A router leaves all the multiprocessors that it can to the wave after it.
    least = _WARPS * (int(cut["DEPTH"]) if tiles <= _WARPS else 1)

    def over(multiprocessors: int) -> tuple[int, dict[str, int]]:
        resident, most = max(multiprocessors // separate, 1), _most_tiles(codes, together) // summed
        share = ceil_div(tiles, resident * ceil_div(tiles, most * resident))
        share = max(share, min(least // (summed * steps), most, tiles))
        sharing, stretch = ceil_div(tiles, share), ceil_div(share * summed * steps, _WARPS)
        scalars = {"outputs": outputs, "tokens": count, "share": share, "sharing": sharing}
        scalars |= {"stretch": stretch, "inverse_stretch": ceil_div(1 << 24, stretch)}
        return separate * sharing, scalars

    groups, scalars = over(cuda.multiprocessors())
    last = Launch(
        "product.cu",
        constants,
        inputs | ({} if residual is None else {"residual": residual}),
        outputs={"y": shape} | dict.fromkeys(route, shape[:-1]),
        dtype=x.dtype,
        groups=groups,
        other_dtypes=route,
        scalars=scalars,
        shared_bytes=shared_bytes,
        spread=Spread(separate * summed * tiles * padded * codes.slots[128], over),
        early=early,
    )
    return [*launches, last]


def product(
    x: mx.array,
    matrix: Matrix,
    before: Prologue,
    rotation: Rotation | None,
    residual: mx.array | None,
    experts: mx.array | None = None,
) -> list[Launch] | None:
    """`experts` has the leading axes of the result."""
    picking = None if experts is None else Picking(experts.shape, {}, {"experts": experts})
    prepared = prepare(x, before, rotation, False, matrix.input_scheme)
    return prepared_product(prepared, matrix, residual, picking)
