"""The transform T of a layer's input, and the same layer and statistics seen through it.

With m = signs * input_scales and B the block-wise Hadamard matrix, T = B diag(m). B is symmetric
and orthonormal, so for a layer y = W x whose inputs have the second moment H:

    W T⁻¹  = (W / m) B        the rows of W, transformed with 1/m
    T H Tᵀ = B (m H m) B      the rows of H transformed with m, then its columns

After rotation every column is rounded equally finely, and the output error is proportional to
Σ_j m_j² mean(x_j²) times Σ_j mean(W_j²) / m_j². That is least at m_j⁴ = mean(W_j²) / mean(x_j²).

That holds for plain rounding. The solver undoes most of the harm of uneven inputs by itself, so
with it the scales lean further toward evening out the weights.

Random signs before a Hadamard matrix are from "QuIP#" (Tseng et al., 2024), and balancing the
channels of weights and inputs from "SmoothQuant" (Xiao et al., 2022).
"""

import zlib
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from .. import kernels

# A channel counts as having at least this share of the median energy, so dead ones stay tame.
_ENERGY_FLOOR = 1e-3
_SCALE_LIMIT = 2.0**6
FOR_ROUNDING, FOR_SOLVER = 0.25, 0.45  # the power of the weights' energy; the inputs get ½ less


@dataclass(frozen=True)
class Transform:
    signs: mx.array
    input_scales: mx.array
    block: int

    @property
    def multiplier(self) -> mx.array:
        return self.signs * self.input_scales.astype(mx.float32)

    def of_inputs(self, x: mx.array) -> mx.array:
        """T x for each row of `x`, in float32."""
        rotation = kernels.Rotation(self.multiplier, self.block)
        return kernels.transform(x.astype(mx.float32), None, rotation)

    def of_weight(self, weight: mx.array) -> mx.array:
        """W T⁻¹ in float32."""
        rotation = kernels.Rotation(1 / self.multiplier, self.block)
        return kernels.transform(weight.astype(mx.float32), None, rotation)

    def of_hessian(self, hessian: mx.array) -> mx.array:
        """T H Tᵀ, of one or of a stack."""
        hessian = mx.contiguous(self.of_inputs(hessian).swapaxes(-1, -2))
        return self.of_inputs(hessian)


def seeded_signs(width: int, seed: int, name: str) -> mx.array:
    """±1 in float32. They depend on `name`, and not on the order in which layers are visited."""
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return mx.array(generator.choice(np.array([-1, 1], np.float32), width))


def _log_energy(energy: mx.array) -> np.ndarray:
    values = np.array(energy, np.float64)
    alive = values[values > 0]
    return np.log(np.maximum(values, _ENERGY_FLOOR * np.median(alive) if alive.size else 1))


def balancing_scales(
    weight_energy: mx.array, input_energy: mx.array, power: float = FOR_ROUNDING
) -> mx.array:
    """Input scales with a geometric mean near 1, exact in both float16 and bfloat16."""
    logs = power * _log_energy(weight_energy) + (power - 0.5) * _log_energy(input_energy)
    scales = np.clip(np.exp(logs - logs.mean()), 1 / _SCALE_LIMIT, _SCALE_LIMIT)
    return mx.array(scales, mx.float32).astype(mx.bfloat16).astype(mx.float16)
