"""MLX's floating-point formats: small floats as levels, with an 8-bit scale for each group.

mxfp4 and mxfp8 are from "Microscaling Data Formats for Deep Learning" (Rouhani et al., 2023).
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import mlx.core as mx

from ...errors import check_choice
from ...kernels import Matrix, Scheme, nearest_minifloat
from ...kernels.operands import E4M3, Minifloat
from .grouped import Grouped
from .packing import pack_bits
from .protocol import Capabilities, Columns, MatrixInfo, Rounded, Store, Tensors

SCHEMES = {
    "mxfp4": Scheme(4, 32, "mxfp4"),
    "nvfp4": Scheme(4, 16, "nvfp4"),
    "mxfp8": Scheme(8, 32, "mxfp8"),
}
# The top levels of a 4-bit float are 4 and 6, so a scale that puts the peak near 4 is often best.
_NVFP4_FACTORS = (0.84, 0.92, 1, 1.09, 1.19, 1.3, 1.41, 1.54)


def _bit_patterns(levels: mx.array, kind: Minifloat, bits: int) -> mx.array:
    """The bit patterns of float32 values that `kind` holds exactly."""
    magnitude = mx.abs(levels)
    shift = 23 - kind.mantissa_bits
    first_normal = mx.array(kind.smallest_normal).view(mx.int32) >> shift
    normal = (magnitude.view(mx.int32) >> shift) - first_normal + 2**kind.mantissa_bits
    subnormal = (magnitude * (2**kind.mantissa_bits / kind.smallest_normal)).astype(mx.int32)
    codes = mx.where(magnitude < kind.smallest_normal, subnormal, normal)
    return (codes + (levels < 0) * 2 ** (bits - 1)).astype(mx.uint8)


class Minifloats(Grouped):
    parts: tuple[str, ...] = ("scales",)
    capabilities: ClassVar = Capabilities()

    @staticmethod
    def asked(mode: str, bits: int | None, group_size: int | None) -> Scheme:
        only = SCHEMES[mode]
        if bits is not None:
            check_choice(f"In {mode} mode, bits", bits, [only.bits])
        if group_size is not None:
            check_choice(f"In {mode} mode, the group size", group_size, [only.group_size])
        return only

    def fitted(self, info: MatrixInfo) -> Scheme | None:
        return None if info.shape[-1] % self.scheme.group_size else self.scheme

    def alternatives(self, info: MatrixInfo) -> dict[Scheme, dict[Scheme, float]]:
        return {}

    def input_scheme(self, bits: int, width: int) -> Scheme | None:
        as_qqmm_takes_it = self.scheme.mode != "mxfp4" and self.scheme.bits == bits
        return self.scheme if as_qqmm_takes_it else super().input_scheme(bits, width)

    def stored_bytes(self, shape: Sequence[int], dtype: mx.Dtype) -> int:
        count = math.prod(shape)
        return count * self.scheme.bits // 8 + count // self.scheme.group_size

    def round(self, columns: Columns, dtype: mx.Dtype) -> Rounded:
        kind = self.scheme.minifloat
        assert kind is not None
        exact = mx.abs(columns.weight + columns.carried).max(axis=-1, keepdims=True) / kind.largest
        if self.scheme.mode == "nvfp4":
            scales = nearest_minifloat(mx.maximum(exact * mx.array(_NVFP4_FACTORS), 2.0**-9), E4M3)
        else:  # the powers of two on either side
            below = (mx.maximum(exact, 2.0**-100).view(mx.int32) & 0x7F800000).view(mx.float32)
            scales = below * mx.array([1.0, 2.0])
        best = self.best_range(columns, scales, mx.zeros_like(scales))
        codes = _bit_patterns(best.codes, kind, self.scheme.bits)
        return Rounded(codes, {"scales": best.ranges["scales"]}, best.errors)

    def pack(self, codes: mx.array, ranges: Tensors, dtype: mx.Dtype) -> Matrix:
        if self.scheme.mode == "nvfp4":
            scales = _bit_patterns(ranges["scales"], E4M3, 8)
        else:  # E8M0, which is float32's own exponent field
            scales = (ranges["scales"].view(mx.int32) >> 23).astype(mx.uint8)
        weight = pack_bits(codes, self.scheme.bits)
        return Matrix(weight, scheme=self.scheme, parts={"scales": scales})

    def moved(self, start: Tensors, offsets: Tensors, store: Store) -> Tensors:
        return {}
