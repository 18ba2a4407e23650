"""MLX's affine format: whole-number levels, with a scale and a bias for each group."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import mlx.core as mx
import numpy as np

from ...errors import check_choice
from ...kernels import Matrix, Scheme, affine_matrix, clipped_levels
from .grouped import Grouped
from .packing import pack_bits
from .protocol import Capabilities, Columns, MatrixInfo, Rounded, Store, Tensors

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
# Against 4 bits. Each bit doubles the steps and adds one; at 2, errors are no longer small.
_RELATIVE_ERROR = {2: 24.0, 3: 4.4, 4: 1.0, 5: 0.24, 6: 0.06, 8: 0.004}
_CANDIDATES = 64
# Points that cover the unit square evenly: the R2 sequence (Roberts, 2018).
_SPREAD = (np.arange(_CANDIDATES) + 0.5) * np.array([[0.7548776662], [0.5698402910]]) % 1


@functools.cache
def _clipped_ends(bits: int, eps: float) -> tuple[mx.array, mx.array]:
    """For each candidate: a step's share of the range, and the steps that the low end gives up."""
    steps = 2**bits - 1
    # Each end of the range gives up at most about a step. It may also grow, by as much as storing
    # the scale could shrink it.
    least, most = -0.1 - steps * eps / 2, 1.2 if bits == 2 else 1.0
    clips = least + (most - least) * _SPREAD
    clips[:, 0] = 0
    below, above = clips
    return mx.array(1 / (steps + below + above)), mx.array(below)


def candidate_ranges(target: mx.array, bits: int, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """Scales and biases, (rows, candidates), for one group of each row."""
    shares, below = _clipped_ends(bits, mx.finfo(dtype).eps)
    low = target.min(axis=-1, keepdims=True)
    scales = (target.max(axis=-1, keepdims=True) - low) * shares
    biases = low + below * scales
    return scales.astype(dtype).astype(mx.float32), biases.astype(dtype).astype(mx.float32)


def round_at_once(x: mx.array, scheme: Scheme) -> Matrix:
    """Pack `x` without a search, as a cache does."""
    levels, scales, biases = clipped_levels(x, scheme)
    codes = pack_bits(levels.astype(mx.uint8).flatten(-2), scheme.bits)
    return affine_matrix(scheme, codes, scales.squeeze(-1), biases.squeeze(-1))


class Affine(Grouped):
    parts: tuple[str, ...] = ("scales", "biases")
    capabilities: ClassVar = Capabilities(trained=("scales", "biases"))

    @staticmethod
    def asked(mode: str, bits: int | None, group_size: int | None) -> Scheme:
        bits, group_size = 4 if bits is None else bits, 64 if group_size is None else group_size
        check_choice("In affine mode, bits", bits, BITS)
        check_choice("In affine mode, the group size", group_size, GROUP_SIZES)
        return Scheme(int(bits), int(group_size))

    def fitted(self, info: MatrixInfo) -> Scheme | None:
        sizes = [n for n in GROUP_SIZES if n <= self.scheme.group_size and info.shape[-1] % n == 0]
        return replace(self.scheme, group_size=max(sizes)) if sizes else None

    def alternatives(self, info: MatrixInfo) -> dict[Scheme, dict[Scheme, float]]:
        return {
            Scheme(4, size): {Scheme(bits, size): _RELATIVE_ERROR[bits] for bits in BITS}
            for size in GROUP_SIZES
            if info.shape[-1] % size == 0
        }

    def stored_bytes(self, shape: Sequence[int], dtype: mx.Dtype) -> int:
        count = math.prod(shape)
        return count * self.scheme.bits // 8 + 2 * dtype.size * (count // self.scheme.group_size)

    def round(self, columns: Columns, dtype: mx.Dtype) -> Rounded:
        ranges = candidate_ranges(columns.weight + columns.carried, self.scheme.bits, dtype)
        best = self.best_range(columns, *ranges)
        return replace(best, codes=best.codes.astype(mx.uint8))

    def pack(self, codes: mx.array, ranges: Tensors, dtype: mx.Dtype) -> Matrix:
        parts = {name: ranges[name].astype(dtype) for name in self.parts}
        return Matrix(pack_bits(codes, self.scheme.bits), scheme=self.scheme, parts=parts)

    def moved(self, start: Tensors, offsets: Tensors, store: Store) -> Tensors:
        # A scale stretches its group about the middle level, and a bias moves that middle.
        middle, before = (2**self.scheme.bits - 1) / 2, start["scales"].astype(mx.float32)
        scales = store("scales", before * (1 + offsets["scales"] * (2 / middle)))
        shift = before * offsets["biases"] + (before - scales) * middle
        return {"scales": scales, "biases": store("biases", start["biases"] + shift)}
