"""The launches that multiply a few tokens by packed weights on CUDA's tensor cores."""

import math

import mlx.core as mx

from ..operands import Matrix, Prologue, Rotation, output_width
from . import cuda, nvrtc, trellis
from .chain import THREADS
from .jit import Launch
from .launches import Constants, ceil_div, prepare

MOST_TOKENS = 16
_MOST_ITEMS = 8
_MOST_SHARE = {1: 64, 8: 16, 16: 16}  # tiles for a thread group, by the tokens that it takes
# A warp's units in flight, those that it prefetches before x is known, and whether that goes on.
_AFFINE: Constants = {"DEPTH": 4, "ANNOUNCED": 8, "ROLLING": False}
_TRELLIS: Constants = {"DEPTH": 2, "ANNOUNCED": 12, "ROLLING": True}


def _codes(matrix: Matrix, dtype: mx.Dtype) -> tuple[Constants, dict[str, mx.array]] | None:
    if matrix.trellis and matrix.parts["cell_scales"].dtype == dtype:
        constants, inputs = trellis.codes(matrix)
        return constants | _TRELLIS | {"TRELLIS": True}, inputs
    scheme = matrix.scheme
    if scheme and scheme.mode == "affine" and all(x.dtype == dtype for x in matrix.parts.values()):
        constants = {"BITS": scheme.bits, "GROUP_SIZE": scheme.group_size, "TRELLIS": False}
        return constants | _AFFINE | ({"DEPTH": 2} if scheme.bits > 5 else {}), matrix.tensors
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
    if x.dtype not in (mx.float16, mx.bfloat16) or nvrtc.architecture() < 80:
        return None
    prepared, codes = (
        prepare(x, before, rotation, False, matrix.input_scheme),
        _codes(matrix, x.dtype),
    )
    (outputs, width), rows = matrix.shape, math.prod(x.shape[:-1])
    shape = (*(x.shape[:-1] if experts is None else experts.shape), outputs)
    items = ceil_div(width // 8, THREADS)
    if prepared is None or codes is None or output_width(x, before) != width or not outputs:
        return None
    if (
        items > _MOST_ITEMS
        or prepared[0]["BLOCK"] > 256
        or (experts is None and rows > MOST_TOKENS)
    ):
        return None
    if residual is not None and residual.shape != shape:
        return None

    count = math.prod(shape[:-1])
    together = 1 if experts is not None or rows == 1 else 8 * ceil_div(rows, 8)
    tile, separate = 32 if matrix.trellis else 16, count if together == 1 else 1
    laid = ceil_div(width + width // 16, 128) * 16  # of 16 bytes, with a float for each 32 values
    common = {"THREADS": THREADS, "TOKENS": together, "TRELLIS": codes[0]["TRELLIS"]}
    constants, inputs, launches = prepared[0] | common | {"ITEMS": items}, prepared[1], []
    if together > 1:
        staged = {"staged": (together, laid, 8)}
        launches.append(Launch("stage.cu", constants, inputs, staged, x.dtype, rows))
        constants, inputs = common | {"WIDTH": width}, {"staged": launches[0].promised[0]}
    optional = {"bias": matrix.bias, "residual": residual, "experts": experts}
    constants |= codes[0] | {
        "LAID": laid,
        "REUSED": count // rows,
        "EXPERTS": experts is not None,
        "BIASED": matrix.bias is not None,
        "RESIDUAL": residual is not None,
    }
    tiles, most = ceil_div(outputs, tile), _MOST_SHARE[together]
    resident = max(cuda.multiprocessors() // separate, 1)
    share = ceil_div(tiles, resident * ceil_div(tiles, most * resident))
    last = Launch(
        "product.cu",
        constants,
        inputs | codes[1] | {name: array for name, array in optional.items() if array is not None},
        outputs={"y": shape},
        dtype=x.dtype,
        groups=separate * ceil_div(tiles, share),
        scalars={"outputs": outputs, "tokens": count, "share": share},
        shared_bytes=16 * laid * (together == 1) + 4 * (most + THREADS // 32) * together * tile,
    )
    return [*launches, last]
