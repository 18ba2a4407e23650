from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels import Activation, Matrix, Norm, Rotation, Scheme, affine_matrix
from mlx_hadamard.kernels.gpu import backend as gpu
from support import oracle
from support.matrices import in_mxfp4, packed
from support.oracle import assert_close, normal, wide

# Each count takes another path on the CPU.
ROWS = [1, 3, 37, 1100]
PACKED = 5e-5  # an x86 CPU holds a few rows of x as 16-bit integers


@pytest.fixture
def linear():
    return getattr(kernels.backend(), "linear", kernels.linear)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(("inputs", "group"), [(96, 32), (192, 32), (576, 64), (1152, 128)])
def test_packed_weights_equal_the_dense_product(linear, bits, inputs, group):
    matrix = packed(71, inputs, Scheme(bits, group), mx.float32)
    for rows in ROWS:
        x = normal(rows, inputs)
        assert_close(linear(x, matrix), wide(x) @ oracle.unpack(matrix).T, PACKED)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("gated", [False, True])
def test_prologue_rotation_bias_and_residual(linear, dtype, quantized, gated):
    bias, rotation = normal(130, dtype=dtype), Rotation(mx.sign(normal(320)), 64)
    before = Activation("silu", True) if gated else Norm(normal(320, dtype=dtype), 1e-5)
    matrix = Matrix(normal(130, 320, dtype=dtype), bias=bias)
    matrix = packed(130, 320, Scheme(4, 64), dtype, bias) if quantized else matrix
    weight = oracle.unpack(matrix) if quantized else wide(matrix.weight)
    tolerance = PACKED if quantized and dtype == mx.float32 else None
    for rows in ROWS:
        x, residual = (normal(1, rows, n, dtype=dtype) for n in (320 * (1 + gated), 130))
        wanted = oracle.transform(x, before, rotation) @ weight.T + wide(bias) + wide(residual)
        assert_close(linear(x, matrix, before, rotation, residual), wanted, tolerance)


@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_very_small_and_very_large_inputs(linear, size):
    matrix, x = packed(71, 576, Scheme(4, 64), mx.float32), size * normal(1, 576)
    assert_close(linear(x, matrix), wide(x) @ oracle.unpack(matrix).T, PACKED)


@pytest.mark.skipif(not kernels.on_cpu(), reason="a GPU leaves these modes to MLX")
@pytest.mark.parametrize(
    "scheme", [Scheme(4, 32, "mxfp4"), Scheme(4, 16, "nvfp4"), Scheme(8, 32, "mxfp8")]
)
def test_floating_point_modes(linear, scheme):
    weight, scales = mx.quantize(normal(71, 160), mode=scheme.mode)
    dense = mx.dequantize(weight, scales, mode=scheme.mode, dtype=mx.float32)
    for rows in ROWS:
        x = normal(rows, 160)
        assert_close(
            linear(x, Matrix(weight, scheme=scheme, parts={"scales": scales})),
            wide(x) @ wide(dense).T,
        )


@pytest.mark.skipif(not kernels.on_cpu(), reason="a GPU leaves float32 to MLX")
@pytest.mark.parametrize("inputs", [64, 192, 2880])
def test_mxfp4_in_whole_vectors_is_read_in_place(linear, inputs):
    matrix, dense = in_mxfp4(71, inputs)
    for rows in 1, 2, 7, 8:
        x = normal(rows, inputs)
        assert_close(linear(x, matrix), wide(x) @ dense.T, PACKED)


def test_a_wrong_width_is_an_error_and_not_a_stray_read():
    with pytest.raises(ValueError, match="quantized_matmul"):
        kernels.linear(normal(1, 64), packed(8, 128, Scheme(4, 64), mx.float32))


def test_a_gradient_passes_through():
    matrix, rotation = Matrix(normal(5, 64)), Rotation(mx.sign(normal(64)), 64)
    gradient = mx.grad(lambda x: kernels.linear(x, matrix, None, rotation).sum())(normal(2, 64))
    wanted = oracle.transform(matrix.weight.sum(0), None, rotation, transposed=True)
    assert_close(gradient[1], wanted)


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("inputs_each", [1, 2])
def test_each_token_goes_through_its_experts(quantized, inputs_each):
    weight, bias, rotation = normal(5, 20, 128), normal(5, 20), Rotation(mx.sign(normal(128)), 64)
    stack = Matrix(weight, bias=bias)
    if quantized:
        codes, scales, biases = mx.quantize(weight)
        stack = replace(affine_matrix(Scheme(4, 64), codes, scales, biases), bias=bias)
        weight = np.array([oracle.unpack(stack.rows(expert)) for expert in range(5)])
    x, chosen = (
        normal(3, 7, inputs_each, 1, 128),
        np.random.default_rng(0).integers(1, 5, (3, 7, 2)),
    )
    wanted = oracle.transform(x, None, rotation) @ wide(weight)[chosen].swapaxes(-1, -2)
    for run in kernels.expert_linear, kernels.reference.expert_linear:
        found = run(x, mx.array(chosen, mx.uint32), stack, rotation, False)
        assert_close(
            found, wanted + wide(bias)[chosen][..., None, :], PACKED if quantized else None
        )


@pytest.mark.parametrize(("rows", "width", "group"), [(2, 64, 64), (48, 64, 64), (33, 256, 128)])
def test_products_that_mlx_fails_at_on_cuda(linear, rows, width, group):
    matrix, x = packed(128, width, Scheme(4, group), mx.float32), normal(rows, width)
    for run in linear, kernels.reference.linear:
        assert_close(run(x, matrix), wide(x) @ oracle.unpack(matrix).T, PACKED)


def test_ordered_experts_that_are_a_slice_of_a_larger_stack():
    both, x, chosen = normal(4, 128, 64), normal(96, 1, 64), np.arange(96) // 24
    found = kernels.expert_linear(x, mx.array(chosen), Matrix(both[:, 64:]), None, True)
    assert_close(found, wide(x) @ wide(both)[chosen, 64:].swapaxes(1, 2))


def test_experts_that_have_run_are_not_held_twice():
    stack, x = affine_matrix(Scheme(4, 64), *mx.quantize(normal(8, 512, 512))), normal(1, 1, 512)
    mx.eval(stack.tensors, x)
    before = mx.get_active_memory()
    mx.eval(kernels.expert_linear(x, mx.arange(8, dtype=mx.uint32), stack, None, False))
    assert mx.get_active_memory() - before < stack.weight.nbytes / 2


@pytest.mark.parametrize("input_scheme", [Scheme(4, 64), Scheme(8, 64), Scheme(8, 32)])
@pytest.mark.parametrize("scheme", [Scheme(4, 32), Scheme(4, 64), Scheme(4, 128), Scheme(3, 64)])
def test_a_rounded_input(linear, scheme, input_scheme):
    matrix = replace(packed(71, 384, scheme, mx.float32), input_scheme=input_scheme)
    norm, rotation = Norm(normal(384), 1e-5), Rotation(mx.sign(normal(384)), 128)
    for rows in 1, 3, 20:
        x = normal(rows, 384)
        exact = oracle.transform(x, norm, rotation)
        nudged = (oracle.rounded(exact + nudge, input_scheme) for nudge in (2e-6, -2e-6))
        clear = np.flatnonzero(np.isclose(*nudged, atol=1e-4).all(axis=1))  # of ties
        wanted = oracle.rounded(exact, input_scheme)[clear] @ oracle.unpack(matrix).T
        assert len(clear) > rows / 2
        assert_close(linear(x, matrix, norm, rotation)[mx.array(clear)], wanted, PACKED)


@pytest.mark.parametrize("scheme", [Scheme(4, 16, "nvfp4"), Scheme(8, 32, "mxfp8")])
def test_an_input_in_a_floating_point_mode_equals_qqmm(linear, scheme, monkeypatch):
    monkeypatch.setattr(gpu, "has_qqmm", lambda: True)
    (weight, scales), x = mx.quantize(normal(64, 192), mode=scheme.mode), normal(3, 192)
    wanted = mx.concatenate([mx.qqmm(row[None], weight, scales, mode=scheme.mode) for row in x])
    for rows in 1, 3:
        assert_close(
            linear(
                x[:rows],
                Matrix(weight, scheme=scheme, parts={"scales": scales}, input_scheme=scheme),
            ),
            wanted[:rows],
        )


def test_an_unknown_codec_is_an_error_and_not_a_guess():
    matrix = replace(packed(8, 128, Scheme(4, 32), mx.float32), scheme=Scheme(4, 32, "e3m0"))
    with pytest.raises(ValueError, match="e3m0"):
        kernels.linear(normal(1, 128), matrix)
