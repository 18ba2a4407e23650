"""The CUDA launches that take new tokens through attention, writing to the cache on the way."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from .. import reference
from ..operands import (
    CLIP,
    FIRST,
    MOST_PRECISE,
    RANGE_DTYPE,
    SEGMENT,
    STEP,
    Attention,
    CachedTokens,
)
from ..selfcheck import Results, noise, noisy_tokens
from . import checked, cuda
from .jit import MEGAKERNEL_THREADS as THREADS
from .jit import Launch
from .launches import Constants, ceil_div, head_inputs, packed_inputs

_MOST_PARTS = 32
_MOST_NEW_CHANNELS = 2048  # of one head's new keys, which wait in shared memory


class CacheAccess(NamedTuple):
    """All that the kernel must know of how a step reads its cache."""

    masked: bool
    offset_per_row: bool
    query_scaled: bool
    renewed: bool  # it makes new buffers, and leaves the cache's own as they are
    packed: tuple[int, int, int] | None = None  # the bits of keys and of values, and the group size
    window: int = 0  # the length of a sliding cache that is full


class Reading(NamedTuple):
    """What changes from step to step, by the kernel's names and in its order."""

    arrays: dict[str, mx.array]
    scalars: dict[str, int]
    sides: tuple[CachedTokens, ...] = ()


def example(
    attention: Attention, access: CacheAccess, shape: Sequence[int], dtype: mx.Dtype
) -> Reading:
    """A short cache of noise. It is lazy: most layers need only its shapes."""
    heads, near, (batch, count, _) = attention.heads, FIRST + STEP + 9, shape
    written, length, capacity = 138 - count, 138, 144
    if access.window:
        written, length, capacity = access.window // 2, access.window, access.window
    if access.packed:
        written, length, capacity = near, near + 1, near if access.renewed else MOST_PRECISE
    scalars = {"written": written, "length": length, "capacity": capacity, "offset": 137}
    scalars["mask_stride"] = length
    shape = batch, heads.keys, capacity, heads.size
    arrays = {
        "keys": noise(shape, dtype, 1, lazy=True),
        "values": noise(shape, dtype, 2, lazy=True),
    }
    sides: tuple[CachedTokens, ...] = ()
    if access.packed:
        *bits, group_size = access.packed
        sides = tuple(
            noisy_tokens(x, n, group_size, seed)
            for seed, (x, n) in enumerate(zip(arrays.values(), bits, strict=True))
        )
        arrays = packed_inputs(*sides)
        scalars |= {
            "packed": sides[0].length,
            "room": 2 * SEGMENT,
            "packing": STEP * access.renewed,
        }
    if access.masked:
        arrays["mask"] = (mx.arange(batch * length) % 7 != 3).reshape(batch, 1, 1, length)
    if access.query_scaled:
        arrays["query_scale"] = mx.full(batch if access.offset_per_row else 1, 0.75, dtype)
    if access.offset_per_row:
        arrays["offsets"] = mx.arange(5, 5 + batch)
    return Reading(arrays, scalars, sides)


def _launches(
    qkv: mx.array, attention: Attention, access: CacheAccess, reading: Reading
) -> list[Launch] | None:
    heads = attention.heads
    (batch, count, _), size, sharing = qkv.shape, heads.size, heads.queries // heads.keys
    if size not in (32, 64, 128, 256, 512) or (described := head_inputs(qkv, heads)) is None:
        return None
    if (access.packed and size > 256) or count * size > _MOST_NEW_CHANNELS:
        return None
    # Query heads that go together read their keys once.
    bundle = max(n for n in (1, 2, 3, 4) if sharing % n == 0 and n * size <= THREADS)
    queries = batch * count * heads.queries
    parts = min(
        max(cuda.multiprocessors() * bundle // queries, 1 + bool(access.packed)), _MOST_PARTS
    )
    constants: Constants = described[0] | {
        "THREADS": THREADS,
        "BUNDLE": bundle,
        "LENGTH": count,
        "SCALE": float(attention.scale),
        "CAPPED": bool(attention.softcap),
        "SOFTCAP": float(attention.softcap or 1),
        "SINKS": attention.sinks is not None,
        "KEPT_FIRST": FIRST,
        **{name.upper(): bool(x) for name, x in access._asdict().items() if name != "window"},
    }
    if access.packed:
        constants |= dict(zip(("KEY_BITS", "VALUE_BITS", "BLOCK"), access.packed, strict=True))
        constants |= {"BLOCK_SCALE": 1 / math.sqrt(access.packed[2]), "SEGMENT": SEGMENT}
        constants |= {"CLIP": CLIP, "MOST_PRECISE": MOST_PRECISE}
    outputs: dict[str, tuple[int, ...]] = {"means": (queries, parts, size)}
    outputs["log_masses"] = queries, parts
    other_dtypes = dict.fromkeys(outputs, mx.float32) | {"next_offsets": mx.int32}
    if access.renewed:
        kept = MOST_PRECISE if access.packed else reading.scalars["length"]
        outputs |= dict.fromkeys(("new_keys", "new_values"), (batch, heads.keys, kept, size))
    if access.offset_per_row:
        outputs["next_offsets"] = (batch,)
    first = Launch(
        "attend_new.cu",
        constants,
        described[1]
        | reading.arrays
        | ({} if attention.sinks is None else {"sinks": attention.sinks}),
        outputs,
        dtype=qkv.dtype,
        groups=queries // bundle * parts,
        other_dtypes=other_dtypes,
        scalars=reading.scalars | {"parts": parts},
        shared_bytes=4 * bundle * THREADS // 32 * size + 32 * THREADS * bool(access.packed),
    )
    last = Launch(
        "join_few.cu",
        {"THREADS": THREADS, "SIZE": size, "PARTS": parts},
        dict(zip(outputs, first.promised[:2], strict=False)),
        {"y": (batch, count, heads.queries * size)},
        dtype=qkv.dtype,
        groups=ceil_div(queries * size, 2 * THREADS),
    )
    return [first, last]


def _expected(qkv: mx.array, attention: Attention, reading: Reading) -> mx.array:
    arrays, scalars = reading.arrays, reading.scalars
    offset = arrays.get("offsets", scalars["offset"])
    q, *new = reference.split_heads(qkv.astype(mx.float32), attention.heads, offset)
    seen = [
        arrays[name][:, :, : scalars["length"]].astype(mx.float32) for name in ("keys", "values")
    ]
    if new:
        at = scalars["written"]
        pairs = zip(seen, new, strict=True)
        seen = [mx.concatenate([x[:, :, :at], y, x[:, :, at + y.shape[2] :]], 2) for x, y in pairs]
    for index, side in enumerate(reading.sides):
        seen[index] = mx.concatenate(
            [reference.unpack_tokens(side, 0, side.length), seen[index]], 2
        )
    if "query_scale" in arrays:
        q = q * arrays["query_scale"].reshape(-1, 1, 1, 1)
    mask = "causal" if qkv.shape[1] > 1 else arrays.get("mask")
    settings = attention.scale, mask, attention.softcap, attention.sinks
    return reference.attention(q, seen[0], seen[1], *settings)


def _packing_trial(launches: list[Launch], reading: Reading) -> tuple[Results, Results]:
    """The tokens that the kernel has appended in place, and what they should unpack to."""
    mx.eval(launches[0]())
    found, wanted = [], []
    for side in reading.sides:
        found.append(reference.dequantize(side.span(side.length, side.length + STEP), RANGE_DTYPE))
        x = side.precise[:, :, FIRST : FIRST + STEP].astype(mx.float32)
        x = x - side.offsets[:, :, side.length // SEGMENT, None]
        x = reference.rotate(x, side.multiplier, side.scheme.group_size)
        levels, scales, biases = reference.clipped_levels(x, side.scheme)
        wanted.append((levels * scales + biases).flatten(-2))
    return found, wanted


def attend_new(
    qkv: mx.array, attention: Attention, access: CacheAccess, reading: Reading
) -> checked.Launches | None:
    """The last launch gives the result. The first one's outputs from the third on replace the
    cache's keys and values if they are renewed, and then its offsets if it has one for each row.

    Several tokens of a sequence need the plainest `access`.
    """

    def noisy() -> tuple[mx.array, Reading]:
        quiet = min(1 / (attention.scale * attention.heads.size**0.5), 1)
        own = example(attention, access, qkv.shape, qkv.dtype)
        mx.eval(own.arrays)
        return quiet * noise(qkv.shape, qkv.dtype), own

    def trial() -> tuple[list[Launch] | None, Results]:
        small, own = noisy()
        mx.eval(expected := _expected(small, attention, own))  # before the kernel writes
        return _launches(small, attention, access, own), [expected]

    def packing_trial() -> tuple[Results, Results]:
        small, own = noisy()
        return _packing_trial(_launches(small, attention, access, own) or [], own)

    found = checked.checked(_launches(qkv, attention, access, reading), trial)
    packs = access.packed and access.renewed
    if found and packs and not checked.trusted("packing", found[0].variant, packing_trial):
        return None
    return found
