"""CUDA's kernel for a few tokens, on a GPU or through the shim."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard.kernels import Activation, Norm, Rotation, Scheme, affine_matrix
from mlx_hadamard.kernels.gpu import cuda
from mlx_hadamard.kernels.gpu.jit import one_by_one
from mlx_hadamard.kernels.gpu.tensor_cores.product import product
from mlx_hadamard.model_file.trellis import Run
from support import oracle
from support.matrices import HIGH, LOW, coded, in_mxfp4, packed
from support.oracle import assert_close, normal, wide

pytestmark = pytest.mark.usefixtures("on_cuda")


def multiplied(x, matrix, before=None, rotation=None, residual=None, experts=None):
    return one_by_one(product(x, matrix, before, rotation, residual, experts))[0]


@pytest.mark.parametrize(
    ("bits", "group", "width", "dtype"),
    [
        (2, 32, 96, mx.bfloat16),
        (3, 64, 576, mx.float16),
        (4, 128, 4224, mx.bfloat16),
        (5, 32, 160, mx.bfloat16),
        (6, 64, 192, mx.float16),
        (8, 64, 192, mx.bfloat16),
    ],
)
def test_each_number_of_bits(bits, group, width, dtype):
    matrix, x = packed(71, width, Scheme(bits, group), dtype), normal(1, width, dtype=dtype)
    assert_close(multiplied(x, matrix), wide(x) @ oracle.unpack(matrix).T)


@pytest.mark.parametrize(("runs", "tokens"), [(None, 5), (None, 16), (LOW, 1), (HIGH, 11)])
def test_tokens_with_a_prologue_a_bias_and_a_residual(runs, tokens):
    dtype = mx.bfloat16
    if runs:
        matrix = coded(runs, 320, mixed=runs is LOW, dtype=dtype)
    else:
        matrix = packed(170, 320, Scheme(4, 64), dtype)
    weight = oracle.unpack_trellis(matrix) if runs else oracle.unpack(matrix)
    matrix, rotation = replace(matrix, bias=normal(170, dtype=dtype)), Rotation(normal(320), 64)
    before = Activation("silu", True) if tokens > 8 else Norm(normal(320, dtype=dtype), 1e-5)
    x, residual = (normal(tokens, 1, n, dtype=dtype) for n in (640 if tokens > 8 else 320, 170))
    wanted = oracle.transform(x, before, rotation) @ weight.T + wide(matrix.bias) + wide(residual)
    assert_close(multiplied(x, matrix, before, rotation, residual), wanted)


@pytest.mark.parametrize("runs", [None, (Run(2, 6, 13), Run(1, 9, 13))], ids=["affine", "trellis"])
def test_eight_tokens_stay_on_the_tensor_cores_of_a_consumer_card(monkeypatch, runs):
    monkeypatch.setattr(cuda, "shared_memory", lambda: 101_376)
    x = normal(8, 2048, dtype=mx.bfloat16)
    matrix = coded(runs, 2048, dtype=x.dtype) if runs else packed(170, 2048, Scheme(4, 64), x.dtype)
    launches = product(x, matrix, None, None, None)
    assert launches[-1].shared_bytes < 101_376 - (12 << 10)
    weight = oracle.unpack_trellis(matrix) if runs else oracle.unpack(matrix)
    assert_close(one_by_one(launches)[0], wide(x) @ weight.T)


@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_trellis_codes_meet_inputs_beyond_float16(size):
    matrix, x = coded(LOW, dtype=mx.bfloat16), (size * normal(1, 96)).astype(mx.bfloat16)
    assert_close(multiplied(x, matrix), wide(x) @ oracle.unpack_trellis(matrix).T)


def test_more_rows_than_the_thread_groups_take_at_once():
    matrix, x = packed(3100, 96, Scheme(2, 32), mx.bfloat16), normal(1, 96, dtype=mx.bfloat16)
    assert_close(multiplied(x, matrix), wide(x) @ oracle.unpack(matrix).T)


@pytest.mark.parametrize(("trellis", "rows"), [(False, 1), (True, 2)])
def test_experts(on_cuda, trellis, rows):
    arrays = mx.quantize(normal(3, 170, 96, dtype=mx.float16), 32, 4)
    stack = affine_matrix(Scheme(4, 32), *arrays)
    stack = coded(LOW, experts=(3,), dtype=mx.float16) if trellis else stack
    unpack = oracle.unpack_trellis if trellis else oracle.unpack
    dense, chosen = np.array([unpack(stack.rows(i)) for i in range(3)]), [[2, 0], [1, 2]]
    x = normal(2, rows, 1, 96, dtype=mx.float16)
    found = on_cuda.checked.expert_linear(x, mx.array(chosen), stack, None)
    assert found[0].file == "product.cu"
    assert_close(one_by_one(found)[0], wide(x) @ dense[chosen].swapaxes(-1, -2))


@pytest.mark.parametrize(
    ("width", "tokens", "dtype"), [(2880, 1, mx.bfloat16), (352, 3, mx.float16)]
)
def test_mxfp4_whose_rows_of_scales_start_anywhere_in_a_word(width, tokens, dtype):
    (matrix, dense), x = in_mxfp4(39, width), normal(tokens, width, dtype=dtype)
    assert_close(multiplied(x, matrix), wide(x) @ dense.T)


def test_mxfp4_experts(on_cuda):
    (stack, dense), chosen = in_mxfp4(3, 35, 96), [[2, 1]]
    x = normal(1, 1, 1, 96, dtype=mx.bfloat16)
    found = on_cuda.checked.expert_linear(x, mx.array(chosen), stack, None)
    assert_close(one_by_one(found)[0], wide(x) @ dense[chosen].swapaxes(-1, -2))
