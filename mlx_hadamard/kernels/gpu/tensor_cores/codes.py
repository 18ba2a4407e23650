"""What codec.cu must know of a matrix."""

from typing import NamedTuple

import mlx.core as mx

from ...operands import Matrix
from .. import nvrtc, trellis
from ..launches import Constants

_UNITS = 256, 128  # columns, by preference


class Codes(NamedTuple):
    constants: Constants
    inputs: dict[str, mx.array]
    slots: dict[int, int]  # the bytes of a unit, in whole lines of 128, by its columns

    @property
    def tile(self) -> int:
        """Its rows."""
        return 32 if self.constants["TRELLIS"] else 16

    def laid_bytes(self, tokens: int) -> int:
        """Of 128 columns of x, as lay_out.cu stores them."""
        return 16 * tokens * (16 + int(self.constants["TRELLIS"]) * (17 if tokens == 1 else 1))

    def laying_out(self, tokens: int) -> Constants:
        shape = {"TOKENS": tokens, "LAID_BLOCK": self.laid_bytes(tokens) // 16}
        return shape | {"TRELLIS": self.constants["TRELLIS"]}


def _affine_slot(columns: int, bits: int, group_size: int, width: int) -> int:
    ranges = columns // group_size
    words = ranges // 2 + (ranges % 2 or width // group_size % 2) if bits < 16 else 0
    return 2 * columns * bits + 128 * words


def _stored(matrix: Matrix, dtype: mx.Dtype) -> Codes | None:
    scheme, width = matrix.scheme, matrix.shape[1]
    if width % 32:
        return None
    if (layout := matrix.trellis) and matrix.parts["cell_scales"].dtype == dtype:
        constants, inputs = trellis.codes(matrix)
        # A pool knows the stored arrays, and not views of them.
        inputs = inputs | {"weight": matrix.weight, "output_scales": matrix.parts["output_scales"]}
        read = max((15 * run.words + 16 * (run.words % 2)) // 32 + 2 for run in layout.runs)
        words = read + read % 2  # fewer variants
        return Codes(
            constants | {"TRELLIS": True, "WORDS": words}, inputs, {128: words * 512 + 128}
        )
    if matrix.mode == "mxfp4":
        slots = {n: 9 * n for n in _UNITS}
        return Codes(
            {"TRELLIS": False, "BITS": 4, "GROUP_SIZE": 32, "MXFP4": True}, matrix.tensors, slots
        )
    floats = matrix.parts.values() if scheme else [matrix.weight]
    if matrix.mode not in (None, "affine") or any(x.dtype != dtype for x in floats):
        return None
    bits, group_size = (scheme.bits, scheme.group_size) if scheme else (16, 32)
    slots = {n: _affine_slot(n, bits, group_size, width) for n in _UNITS}
    return Codes({"TRELLIS": False, "BITS": bits, "GROUP_SIZE": group_size}, matrix.tensors, slots)


def codes_of(matrix: Matrix, dtype: mx.Dtype) -> Codes | None:
    """None if the tensor cores cannot multiply it by values of `dtype`."""
    if dtype not in (mx.float16, mx.bfloat16) or nvrtc.architecture() < 80 or not matrix.shape[0]:
        return None
    if (found := _stored(matrix, dtype)) is None:
        return None
    few = matrix.shape[0] < 16 and not matrix.trellis
    constants = found.constants | {"FEW_ROWS": few, "BIASED": matrix.bias is not None}
    bias = {} if matrix.bias is None else {"bias": matrix.bias}
    return Codes(constants, found.inputs | bias, found.slots)
