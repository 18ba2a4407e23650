"""MLX for mlx-lm's own layers, which the tests use as a peer. On CUDA it has three faults.

This package routes around them, and so must not be given these.
"""

import mlx.core as mx
import mlx.nn.layers.quantized
import mlx_lm.models.mla
import mlx_lm.models.switch_layers

_quantized_matmul = mx.quantized_matmul


def quantized_matmul(x, weight, scales, biases, transpose, *packing, **named):
    scales = mx.contiguous(scales)  # it refuses a broadcast
    if transpose and scales.shape[-1] > 1:  # the rest raises an error, or is wrong on Hopper
        return _quantized_matmul(x, weight, scales, biases, True, *packing, **named)
    dense = mx.dequantize(weight, scales, biases, *packing, **named)
    return x @ (dense.swapaxes(-1, -2) if transpose else dense)


class _Mended:
    quantized_matmul = staticmethod(quantized_matmul)

    def gather_mm(self, x, weight, **chosen):  # it misreads a slice of a stack
        return mx.gather_mm(x, mx.contiguous(weight), **chosen)

    def __getattr__(self, name):
        return getattr(mx, name)


def install():
    for module in mlx.nn.layers.quantized, mlx_lm.models.mla, mlx_lm.models.switch_layers:
        module.mx = _Mended()
