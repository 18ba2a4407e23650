"""The CUDA launches that take one new token through attention, writing to the cache on the way."""

from typing import NamedTuple

import mlx.core as mx

from ..operands import Heads
from . import cuda
from .chain import THREADS
from .jit import Launch
from .launches import join_parts, turning

VARYING = ("written", "length", "capacity", "offset", "mask_stride")


class Reading(NamedTuple):
    """The arrays of a step that are not the layer's own."""

    keys: mx.array
    values: mx.array
    mask: mx.array | None
    offsets: mx.array | None  # one for each sequence, in place of the scalar `offset`

    @property
    def arrays(self) -> list[mx.array]:
        return [x for x in self if x is not None]


def attend_new(
    qkv: mx.array,
    heads: Heads,
    reading: Reading,
    *,
    scale: float,
    softcap: float,
    long: bool,
    renewed: bool,
    scalars: dict[str, int],
) -> list[Launch] | None:
    """The last launch gives the result first. The first one's last outputs replace the cache's.

    Those are the keys and values if they are `renewed`, and then the offsets if there are any.
    A `long` context is cut into parts, so that all the GPU reads it.
    """
    batch, size, sharing = len(qkv), heads.size, heads.queries // heads.keys
    if size not in (32, 64, 128, 256) or (turned := turning(qkv, heads)) is None:
        return None
    queries, cores = batch * heads.queries, cuda.multiprocessors()
    # Query heads that go together read their keys once, but take longer over each.
    bundles = [n for n in (1, 2, 4) if sharing % n == 0 and n * size <= THREADS]
    bundle = next((n for n in bundles if queries <= n * cores and not long), bundles[-1])
    parts = max(cores * bundle // queries, 1) if long else 1
    constants = turned[0] | {
        "THREADS": THREADS,
        "BUNDLE": bundle,
        "SCALE": float(scale),
        "CAPPED": bool(softcap),
        "SOFTCAP": float(softcap or 1),
        "MASKED": reading.mask is not None,
        "OFFSET_PER_ROW": reading.offsets is not None,
        "RENEWED": renewed,
        "IN_PARTS": parts > 1,
    }
    outputs: dict[str, tuple[int, ...]] = {"y": (batch, 1, queries // batch * size)}
    if parts > 1:
        outputs = {"means": (queries, parts, size)} | dict.fromkeys(
            ("tops", "masses"), (queries, parts)
        )
    other_dtypes = dict.fromkeys(outputs.keys() - {"y"}, mx.float32) | {"next_offsets": mx.int32}
    if renewed:
        outputs |= dict.fromkeys(("new_keys", "new_values"), reading.keys.shape)
    if reading.offsets is not None:
        outputs["next_offsets"] = (batch,)
    first = Launch(
        "attend_new.cu",
        constants,
        turned[1] | {name: x for name, x in reading._asdict().items() if x is not None},
        outputs,
        dtype=qkv.dtype,
        groups=queries // bundle * parts,
        other_dtypes=other_dtypes,
        scalars={**scalars, "parts": parts},
        shared_bytes=4 * bundle * THREADS // 32 * size,
    )
    if parts == 1:
        return [first]
    return [first, join_parts((batch, heads.queries, size), qkv.dtype, first.promised[:3], THREADS)]
