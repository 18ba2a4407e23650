"""Hot rows: a second, 4-bit helping for the rows of the most frequent tokens.

A few percent of a vocabulary make up most of any text, and most of what a head predicts. So bits
spent on their rows remove far more error than the same bits spread over the table.
"""

import mlx.core as mx
import numpy as np

from .. import kernels
from ..kernels import Grid, Matrix
from ..models.building import Weights
from ..portable import HOT_BITS, HOT_TENSORS
from ..quant.allocation import stored_bytes
from ..quant.solver import Factor, quantize
from .shards import header_bytes_at_most

# Tokenizers number their frequent tokens first. That decides among tokens that were seldom seen.
_PRIOR_SHARE, _PRIOR_OFFSET = 0.2, 1000
_TRUST = 0.85  # other text has fewer of these tokens than the text that chose them
_FRACTIONS = (128, 64, 32, 16)


def _frequencies(token_counts: np.ndarray) -> np.ndarray:
    prior = 1 / (np.arange(len(token_counts)) + _PRIOR_OFFSET)
    seen = token_counts / token_counts.sum()
    return (1 - _PRIOR_SHARE) * seen + _PRIOR_SHARE * prior / prior.sum()


def remaining_errors(token_counts: np.ndarray) -> dict[int, float]:
    """For each number of hot rows worth trying, the share of a table's error that it leaves."""
    covered = np.cumsum(np.sort(_frequencies(token_counts))[::-1])
    counts = filter(None, (len(token_counts) // fraction for fraction in _FRACTIONS))
    return {count: 1 - _TRUST * float(covered[count - 1]) for count in counts}


def hot_bytes(path: str, count: int, width: int, group_size: int, dtype: mx.Dtype) -> int:
    headers = sum(header_bytes_at_most(f"{path}.{name}") for name in HOT_TENSORS)
    return headers + 4 * count + stored_bytes(count * width, Grid(HOT_BITS, group_size), dtype.size)


def hot_tensors(
    weight: mx.array, packed: Matrix, factor: Factor | None, token_counts: np.ndarray, count: int
) -> Weights:
    """What `packed` lost of `weight`, in the rows of the `count` most frequent tokens."""
    assert packed.grid is not None and packed.scales is not None
    order = np.argsort(-_frequencies(token_counts), kind="stable")
    rows = mx.array(np.sort(order[:count]), mx.int32)
    lost = weight[rows] - kernels.dequantize(packed.rows(rows), mx.float32)
    hot = quantize(lost, factor, Grid(HOT_BITS, packed.grid.group_size), packed.scales.dtype)
    assert hot.scales is not None and hot.biases is not None
    return dict(zip(HOT_TENSORS, (rows, hot.weight, hot.scales, hot.biases), strict=True))
