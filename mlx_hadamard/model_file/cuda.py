"""On CUDA, MLX's float32 product with groups of 128 launches for only 32 tokens at once."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .layers import extend
from .stock import Config


def _in_runs(product: Any, x: mx.array) -> mx.array:  # CUDA launches at most 32 tokens at once
    runs = mx.split(rows := x.reshape(-1, x.shape[-1]), list(range(32, len(rows), 32)))
    return mx.concatenate([product(run) for run in runs]).reshape(*x.shape[:-1], -1)


class _InRuns(nn.Module):
    def __call__(self, x: mx.array) -> mx.array:
        return _in_runs(super().__call__, x) if x.dtype == mx.float32 else super().__call__(x)

    def as_linear(self, x: mx.array) -> mx.array:
        return _in_runs(super().as_linear, x)


class _SplitsOnCuda(nn.Module):
    def load_weights(self, *args: Any, **kwargs: Any) -> nn.Module:
        for x in self.modules() if mx.cuda.is_available() else ():
            if isinstance(x, nn.QuantizedLinear | nn.QuantizedEmbedding) and x.group_size > 64:
                extend(x, _InRuns)
        return super().load_weights(*args, **kwargs)


def split_products_on_cuda(model: nn.Module, config: Config) -> None:
    extend(model, _SplitsOnCuda)
