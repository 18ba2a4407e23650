"""One buffer for all the arrays of a decoder layer.

MLX spends a microsecond of the host's time on each input of a kernel, and a CUDA step reads a
thousand arrays. A pool is one input.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

ALIGNMENT = 256  # as of a buffer that CUDA allocates
_MOST_BYTES = 2**31 - 1  # MLX's axes are ints


class Pool(NamedTuple):
    whole: mx.array
    members: list[tuple[mx.array, int]]  # each with its first byte


def pooled(arrays: Sequence[mx.array]) -> Pool | None:
    """Each matrix becomes a view of the pool, in place, so hardly any memory is added.

    A vector is only copied. It would keep the pool alive after the matrices had been replaced.
    """
    pieces: list[mx.array] = []
    members, size = [], 0
    for x in arrays:
        members.append((x, size))
        if (size := size + x.nbytes + (gap := -x.nbytes % ALIGNMENT)) > _MOST_BYTES:
            return None
        pieces += x.flatten().view(mx.uint8), mx.zeros(gap, mx.uint8)
    whole = mx.concatenate([piece for piece in pieces if piece.size])
    for x, start in members:
        if x.ndim > 1:
            x[...] = whole[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    mx.eval(whole, arrays)
    mx.clear_cache()  # or it would come to hold a second copy of the model
    return Pool(whole, members)
