"""A prompt through experts that stay packed. Its choices are sorted into blocks of one expert each.

Unpacking a stack for a library's matmul would move eight times its bytes, however short the prompt.
"""

import math
from dataclasses import replace

import mlx.core as mx

from ... import token_ops
from ...operands import Activation, Clamped, Projection
from ...selfcheck import Results, noise
from .. import cuda
from ..checked import Launches, checked, chosen_in_float32, sample_of, some_experts
from ..jit import Launch
from ..launches import MOST_ITEMS, Constants, Opened, ceil_div, prepare_for
from .codes import codes_of
from .product import LARGEST_BLOCK

_TOKENS, _ROWS, _COLUMNS = 32, 256, 128  # that a thread group multiplies at once
_RESIDENT, _MOST_DEPTH = 2, 4
_SORTING_THREADS, _STAGING_THREADS = 1024, 128


def _sorted(indices: mx.array, experts: int) -> Launch:
    blocks = min(indices.size // _TOKENS + experts, indices.size)
    return Launch(
        "sort_choices.cu",
        {"THREADS": _SORTING_THREADS, "TOKENS": _TOKENS},
        {"indices": indices},
        {"places": indices.shape, "owners": (blocks, _TOKENS), "experts": (blocks,)},
        dtype=mx.int32,
        groups=1,
        scalars={"choices": indices.size, "blocks": blocks},
    )


def _launches(order: Launch, x: mx.array, own: Projection, opened: Opened | None) -> list[Launch]:
    """They stage and multiply `x`, which has a row for each choice or for each token."""
    (places, owners, experts), (outputs, width) = order.promised, own.matrix.shape
    prepared, codes = prepare_for(own, x, opened), codes_of(own.matrix, x.dtype)
    if not prepared or not codes or prepared[0]["BLOCK"] > LARGEST_BLOCK:
        return []
    steps, warps, laid = ceil_div(width, _COLUMNS), _ROWS // codes.tile, codes.laid_bytes(_TOKENS)
    chunks, step = steps * _COLUMNS // 8, laid + warps * codes.slots[_COLUMNS]
    items = ceil_div(chunks, _STAGING_THREADS) if prepared[0]["NORM"] else 1
    depth = min(max(cuda.shared_memory() // _RESIDENT // step, 2), _MOST_DEPTH)
    if prepared[0]["WIDTH"] != width or items > MOST_ITEMS or depth * step > cuda.shared_memory():
        return []
    constants: Constants = {"THREADS": _STAGING_THREADS, "ITEMS": items, "PADDED": 8 * chunks}
    staging = Launch(
        "stage.cu",
        prepared[0]
        | codes.laying_out(_TOKENS)
        | constants
        | {"SUMMED": 1, "PLACED": places.size // math.prod(x.shape[:-1])},
        prepared[1] | {"places": places},
        {"staged": (len(experts), steps * laid // 2)},
        dtype=x.dtype,
        groups=places.size * ceil_div(chunks, items * _STAGING_THREADS),
    )
    constants = {"THREADS": 32 * warps, "RESIDENT": _RESIDENT, "WIDTH": width, "DEPTH": depth}
    constants |= {"COLUMNS": _COLUMNS, "SLOT_BYTES": codes.slots[_COLUMNS]}
    multiplying = Launch(
        "grouped.cu",
        constants | codes.laying_out(_TOKENS) | codes.constants,
        {"staged": staging.promised[0], "owners": owners, "experts": experts} | codes.inputs,
        {"y": (*places.shape, outputs)},
        dtype=x.dtype,
        groups=len(experts) * ceil_div(outputs, _ROWS),
        scalars={"outputs": outputs},
        shared_bytes=max(depth * step, 4 * _TOKENS * warps * (codes.tile + 4)),
    )
    return [staging, multiplying]


def _checked(
    order: Launch, x: mx.array, own: Projection, opened: Opened | None = None
) -> list[Launch]:
    def trial() -> tuple[Launches, Results]:
        top, chosen = replace(own, matrix=sample_of(own.matrix)), order.promised[0].shape[-1]
        indices = some_experts((1, ceil_div(3 * _TOKENS + 5, chosen), chosen), top.matrix)
        shape = *indices.shape[: x.ndim - 1], x.shape[-1]
        small, up = (noise(shape, x.dtype, seed) for seed in (0, 1))
        wide, few = small.astype(mx.float32), _sorted(indices, len(top.matrix.weight))
        inner = token_ops.gated(wide, up.astype(mx.float32), opened.function) if opened else wide
        found = _launches(few, small, top, opened and opened._replace(up=up))
        return [few, *found], [chosen_in_float32(inner, indices, top)]

    found = _launches(order, x, own, opened)
    return found if found and checked([order, *found], trial) else []


def through_experts(
    x: mx.array,
    indices: mx.array,
    stacks: tuple[Projection, Projection, Projection],
    function: Activation | Clamped,
) -> Launches | None:
    """`x` is (batch, length, width). The launches have passed their self-check."""
    gate, up, down = stacks
    experts = len(gate.matrix.weight)
    if experts > _SORTING_THREADS or any(each.matrix.scheme is None for each in stacks):
        return None
    order = _sorted(indices.astype(mx.uint32), experts)
    gates, ups = _checked(order, x, gate), _checked(order, x, up)
    if not gates or not ups:
        return None
    if ups[0].variant == gates[0].variant and up.rotation is gate.rotation:
        ups = [replace(ups[1], inputs=ups[1].inputs | {"staged": gates[0].promised[0]})]
    downs = _checked(order, gates[-1].promised[0], down, Opened(ups[-1].promised[0], function))
    return [order, *gates, *ups, *downs] if downs else None
