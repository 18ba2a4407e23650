"""Hot rows: a second, 4-bit matrix that corrects the rows of the most frequent tokens.

A few percent of a vocabulary make up most of any text, and most of what a head predicts. So bits
spent on their rows remove far more error than the same bits spread over the embedding.
"""

import mlx.core as mx
import numpy as np

from ... import kernels
from ...checkpoint.building import Weights
from ...checkpoint.headers import header_bytes_at_most
from ...kernels import Matrix, Scheme
from ...model_file.layers import HOT_BITS, HOT_TENSORS
from ...quant.codecs.registry import codec_of
from ...quant.factors import Factors
from ...quant.feedback import quantize
from ...rotate.rows import Rows
from .matrix_info import token_frequencies

_TRUST = 0.85  # other text has fewer of these tokens than the text that chose them
_FRACTIONS = (128, 64, 32, 16)


def remaining_errors(token_counts: np.ndarray) -> dict[int, float]:
    """For each number of hot rows worth trying, the share of the error that it leaves."""
    covered = np.cumsum(np.sort(token_frequencies(token_counts))[::-1])
    counts = filter(None, (len(token_counts) // fraction for fraction in _FRACTIONS))
    return {count: 1 - _TRUST * float(covered[count - 1]) for count in counts}


def hot_bytes(path: str, count: int, width: int, group_size: int, dtype: mx.Dtype) -> int:
    headers = sum(header_bytes_at_most(f"{path}.{name}") for name in HOT_TENSORS)
    return (
        headers
        + 4 * count
        + codec_of(Scheme(HOT_BITS, group_size)).stored_bytes((count, width), dtype)
    )


def hot_tensors(
    weight: Rows,
    packed: Matrix,
    factor: Factors | None,
    *,
    token_counts: np.ndarray,
    count: int,
    dtype: mx.Dtype,
) -> Weights:
    """What `packed` lost of `weight`, in the rows of the `count` most frequent tokens."""
    assert packed.scheme is not None
    order = np.argsort(-token_frequencies(token_counts), kind="stable")
    rows = mx.array(np.sort(order[:count]), mx.int32)
    lost = weight[rows] - kernels.dequantize(packed.rows(rows), mx.float32)
    hot = quantize(lost, factor, Scheme(HOT_BITS, packed.scheme.group_size), dtype)
    return dict(zip(HOT_TENSORS, (rows, *hot.tensors.values()), strict=True))
