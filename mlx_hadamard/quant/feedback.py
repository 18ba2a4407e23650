"""Rounds a matrix so that its outputs, not its entries, stay close: GPTQ, in its LDL form.

For rounding errors E = W - Ŵ, the output error is tr(E H Eᵀ), where H is the second moment of the
inputs. Write H = U D Uᵀ with U unit upper triangular. Then the error is Σ_k D_k ‖(E U)_k‖², and

    (E U)_k = (W_k + Σ_{j<k} U_jk E_j) - Ŵ_k.

So column k rounds the bracket, its weights plus the errors fed forward from earlier columns, and
its own error costs D_k. This takes one Cholesky factorization and no inverse.

The columns of a group are rounded one after another, so each group's range is chosen when its turn
comes, by what it costs with all the feedback that it gets. That part is the codec's.

Where the covariance G of the gradients at the outputs is known, the model's error is tr(G E H Eᵀ).
The same argument then holds down the rows, for G = V Δ Vᵀ: a block of rows aims at its own weights
plus Σ V_abᵀ E_a over the blocks a that were rounded before it. `wavefront.py` has the order.

From "GPTQ" (Frantar et al., 2022). The LDL form is from "QuIP" (Chee et al., 2023), and feedback
between rows from "YAQA" (Tseng et al., 2025).
"""

from collections.abc import Iterator, Sequence
from functools import partial

import mlx.core as mx

from .. import kernels
from ..kernels import Matrix, Scheme
from ..ranks import ONE_RANK, Ranks
from ..rotate.rows import Tensor
from .codecs.protocol import Arrangement, MatrixInfo
from .codecs.registry import codec_of, stack
from .factors import Factors, divided, row_feedback
from .wavefront import Grid, round_in_turn

# Slabs of rows are independent, so a tall matrix is solved in slices of this many weights.
_SLICE = 1 << 22
# A trellis search keeps one of a GPU's cores busy for each 64 rows, so there a slice is as large as
# the memory allows. The solver holds 24 bytes for each of its weights.
_LARGEST_SLICE, _GPU_BYTES_PER_WEIGHT = 1 << 26, 160


def for_noisy_inputs(weight: mx.array, noise: mx.array, factors: Factors, index: int) -> mx.array:
    """The weights that come closest to `weight`'s outputs, from inputs with independent noise.

    The factor at `index` is of H + N, where N holds each channel's `noise`. They are
    W - W N (H + N)⁻¹.
    """
    return weight - divided(weight * noise, factors, index)


def _reordered(x: mx.array, order: mx.array) -> mx.array:
    """The columns of each matrix in its own `order`. The matrices lie one below the other."""
    stacked = x.reshape(len(order), -1, x.shape[-1])
    return mx.take_along_axis(stacked, order[:, None], axis=2).reshape(x.shape)


def _quantize_rows(
    arranged: list[Arrangement], rows: range, factors: Factors | None, dtype: mx.Dtype
) -> list[Matrix]:
    """The same rows of each matrix."""
    pieces, first, count = [each.piece(rows) for each in arranged], arranged[0], len(arranged)
    weight, scheme = mx.stack([x for x, _ in pieces]).astype(mx.float32), pieces[0][1]
    size, feedback = scheme.group_size, None
    grid = Grid(count, 1, 1, weight.shape[-1] // size, size)
    if first.covariance is not None:
        slabs = first.covariance[rows.start // first.unit : rows.stop // first.unit]
        feedback = row_feedback(slabs, first.block)
        grid = Grid(count, len(slabs), first.unit // first.block, grid.groups, size)
    cells = grid.cut(_reordered(weight, factors.order) if factors else weight)
    del pieces, weight  # so that they are freed once they are in order
    rounding = partial(codec_of(scheme).round, dtype=dtype)
    codes, ranges = round_in_turn(cells, grid, factors, feedback, rounding)
    del cells
    if factors:
        codes = _reordered(codes, back := mx.argsort(factors.order, axis=1))
        ranges = {k: _reordered(x, back[:, ::size] // size) for k, x in ranges.items()}
    whole = codec_of(scheme).pack(codes, ranges, dtype)
    mx.eval(parts := {name: mx.split(x, count) for name, x in whole.tensors.items()})
    return [whole.with_tensors({k: x[at] for k, x in parts.items()}) for at in range(count)]


def _joined(pieces: Sequence[Matrix]) -> Matrix:
    if len(pieces) > 1:
        mx.clear_cache()  # the copy is a tall matrix's peak, and no kept buffer is of its size
    joined = stack(pieces)
    assert joined is not None
    mx.eval(joined.tensors)  # which frees the pieces
    return joined


def rows_at_once(width: int) -> int:
    weights = min((kernels.gpu_memory() or 0) // _GPU_BYTES_PER_WEIGHT, _LARGEST_SLICE)
    return kernels.rows_per_dispatch(max(max(weights, _SLICE) // width, 1), max(width // 2, 1) ** 2)


def matrices_at_once(rows: int, width: int) -> int:
    """So many take the memory of one slice, or of its factors as they are made."""
    return max(6 * rows_at_once(width) // max(6 * rows + width, 4 * width), 1)


def quantize_each(
    weights: Sequence[Tensor],
    factors: Factors | None,
    scheme: Scheme,
    dtype: mx.Dtype,
    *,
    infos: Sequence[MatrixInfo],
    ranks: Ranks = ONE_RANK,
) -> list[Matrix]:
    """Pack matrices of one shape by `scheme`, side by side. The `ranks` share their rows.

    The factors must be for the scheme's group size.
    """
    arranged = list(map(codec_of(scheme).arranged, weights, infos))
    unit, width = arranged[0].unit, weights[0].shape[1]
    step = max(rows_at_once(width) // unit, 1) * unit

    def solved(run: range) -> Iterator[Matrix]:
        sharing = ranks if len(run) // unit >= ranks.size else ONE_RANK
        share = sharing.share(len(run) // unit)
        own = run[share.start * unit : share.stop * unit]
        spans = (own[at : at + step] for at in range(0, len(own), step))
        slices = (_quantize_rows(arranged, at, factors, dtype) for at in spans)
        for joined in [_joined(pieces) for pieces in zip(*slices, strict=True)]:
            yield joined.with_tensors({k: sharing.joined(x) for k, x in joined.tensors.items()})

    runs = zip(*map(solved, arranged[0].runs), strict=True)
    return [each.finish(_joined(its)) for each, its in zip(arranged, runs, strict=True)]


def quantize(
    weight: Tensor,
    factor: Factors | None,
    scheme: Scheme,
    dtype: mx.Dtype,
    info: MatrixInfo | None = None,
) -> Matrix:
    """`quantize_each` for one matrix."""
    infos = [info or MatrixInfo(weight.shape)]
    return quantize_each([weight], factor, scheme, dtype, infos=infos)[0]
