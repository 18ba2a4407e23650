"""An orthogonal matrix Q for a residual stream of any width.

A norm without its gain commutes with Q: `norm(x Q) = norm(x) Q`. For LayerNorm that also takes a Q
that leaves the all-ones vector in place, since the mean is removed along it. So once each gain is
folded into the linears that read it, the whole stream can be rotated inside the weights.

A tied head is the exception. Its gain cannot go into its matrix, which is also the embedding. But
a Q that mixes only channels of equal gain commutes with the gain too, and the two stay tied.

Rotating the stream inside the weights is from "QuaRot" (Ashkboos et al., 2024).
"""

import numpy as np

_LARGEST_GROUP = 256


def _flat_matrix(size: int) -> np.ndarray:
    """Symmetric, orthogonal, with a constant first row and no entry above sqrt(2 / size)."""
    index = np.arange(size)
    if size & (size - 1) == 0:  # Hadamard
        return (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(size)
    angle = 2 * np.pi * np.outer(index, index) / size  # Hartley
    return (np.cos(angle) + np.sin(angle)) / np.sqrt(size)


def even_groups(channels: np.ndarray) -> list[np.ndarray]:
    return np.array_split(channels, -(-len(channels) // _LARGEST_GROUP))


def groups_of_similar_gain(gain: np.ndarray, tolerance: float) -> list[np.ndarray]:
    """Channels whose gains are within a share `tolerance` of their group's middle."""
    order = np.argsort(gain, kind="stable")
    groups, start = [], 0
    for end in range(1, len(order) + 1):
        low, high = gain[order[start]], gain[order[min(end, len(order) - 1)]]
        if end == len(order) or high - low > tolerance * abs(high + low):
            groups += even_groups(order[start:end])
            start = end
    return groups


def mixing_matrix(groups: list[np.ndarray], centred: bool, seed: int) -> np.ndarray:
    """Q in float64. It mixes the channels within each group, which must cover the width."""
    generator, width = np.random.default_rng(seed), sum(map(len, groups))
    matrix = np.zeros((width, width))
    for group in groups:
        flat, signs = _flat_matrix(len(group)), generator.choice([-1.0, 1.0], len(group))
        signs[0] = 1
        matrix[np.ix_(group, group)] = (flat * signs) @ flat if centred else signs[:, None] * flat
    return matrix
