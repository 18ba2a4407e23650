"""Folds the transform of the attention's output into the value heads.

Attention mixes tokens and never channels, so a transform that stays within a head gives the same
result on the values as on the attended output. Query heads that share a value head share it.

From "QuaRot" (Ashkboos et al., 2024).
"""

import mlx.core as mx
import numpy as np

from .balance import Transform


def shared_by_key_head(energy: mx.array, keys: int, size: int) -> mx.array:
    """Averages (query heads * size) over the heads that share a value head."""
    return energy.reshape(keys, -1, size).mean(axis=1).flatten()


def fold_into_values(
    rows: mx.array, transform: Transform, size: int, interleaved: bool
) -> mx.array:
    """Transform the outputs of a value layer, or the value part of a merged q/k/v layer.

    `rows` is its weight or its bias. Values come last: of all rows, or of each head's.
    """
    count = len(transform.signs)
    heads = count // size if interleaved else 1
    by_head = mx.unflatten(rows.astype(mx.float32), 0, (heads, -1))
    others, values = by_head[:, : -count // heads], by_head[:, -count // heads :]
    folded = transform.of_inputs(values.flatten(0, 1).T).T.reshape(values.shape)
    return mx.concatenate([others, folded], axis=1).flatten(0, 1)


def evened_by_value_head(rows: np.ndarray, keys: int, size: int, interleaved: bool) -> np.ndarray:
    """An energy for each row of such a layer, as it is once the rows of each value head mix."""
    heads, result = keys if interleaved else 1, rows.copy()
    values = result.reshape(heads, -1, size)[:, -keys // heads :]
    values[:] = values.mean(axis=-1, keepdims=True)
    return result
