from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

from mlx_hadamard import kernels
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.models.acceleration import accelerate


def in_float32(name: str | Path) -> nn.Module:
    """On a GPU, rounding the activations to 16 bits would add a KL of its own."""
    checkpoint = Checkpoint.open(name)
    model = checkpoint.plain_model()
    if not kernels.on_cpu():
        model.set_dtype(mx.float32)
    return accelerate(model, checkpoint.config)
