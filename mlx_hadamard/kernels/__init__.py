"""Internal. One signature for each operation, run by the best back end for the default device."""

from . import reference
from .dispatch import backend, on_cpu, recycling_buffers, reference_only, tuned
from .operands import Activation, Grid, Heads, Mask, Matrix, Norm, Operand, Prologue, Rotation
from .reference import dequantize

transform = tuned(reference.transform)
linear = tuned(reference.linear)
split_heads = tuned(reference.split_heads)
attention = tuned(reference.attention)
cross_entropy = tuned(reference.cross_entropy)
divergence = tuned(reference.divergence)
sample = tuned(reference.sample)
gram = tuned(reference.gram)
rounding_moments = tuned(reference.rounding_moments)
sweep = tuned(reference.sweep)

__all__ = [
    "Activation",
    "Grid",
    "Heads",
    "Mask",
    "Matrix",
    "Norm",
    "Operand",
    "Prologue",
    "Rotation",
    "backend",
    "dequantize",
    "on_cpu",
    "recycling_buffers",
    "reference_only",
]
