"""The kernels' derivatives, against MLX's own differentiation of the reference."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels import Activation, Heads, Norm, Rotation, Scheme, affine_matrix
from mlx_hadamard.kernels.cpu import backend, gradients
from mlx_hadamard.kernels.gpu import gradients as gpu_gradients
from support.matrices import LOW, coded
from support.oracle import assert_close, normal


def assert_same_gradients(run, *inputs, tuned=gradients):
    """`run` takes a back end and the inputs. One that declines gives None, and fails."""
    if tuned is gradients and kernels.backend() is not backend:
        pytest.skip("for the Linux CPU")

    def loss(ops, arrays):
        results = run(ops, *arrays)
        results = [results] if isinstance(results, mx.array) else results
        return sum((y * normal(*y.shape, seed=9)).sum() for y in results)

    with kernels.differentiating(ranges=True):
        found = mx.grad(lambda arrays: loss(tuned, arrays))(inputs)
    with mx.stream(mx.cpu):  # on CUDA, MLX cannot launch the gradient of a stack's weights
        wanted = mx.grad(lambda arrays: loss(kernels.reference, arrays))(inputs)
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, theirs, 5e-5)


@pytest.mark.parametrize("function", ["silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_activation_and_rotation(function, gated):
    assert_same_gradients(
        lambda ops, x, m: ops.transform(x, Activation(function, gated), Rotation(m, 32)),
        2 * normal(2, 5, 96 * (1 + gated)),
        normal(96),
    )


@pytest.fixture(params=["cpu", "cuda"])
def tuned(request):
    if request.param == "cpu":
        return gradients
    request.getfixturevalue("on_cuda" if request.param == "cuda" else "shimmed_metal")
    return gpu_gradients


@pytest.mark.parametrize("bits", [3, 4])
def test_linear_with_its_ranges_norm_and_bias(tuned, bits):
    codes, *ranges = mx.quantize(normal(100, 128), 32, bits)

    def run(ops, x, gain, bias, scales, biases):
        return ops.linear(
            x,
            replace(affine_matrix(Scheme(bits, 32), codes, scales, biases), bias=bias),
            Norm(gain, 1e-5),
        )

    assert_same_gradients(run, normal(2, 7, 128), normal(128), normal(100), *ranges, tuned=tuned)


@pytest.mark.parametrize("tuned", ["cpu", "cuda", "metal"], indirect=True)
def test_the_input_of_trellis_codes(tuned):
    matrix, rotation = coded(LOW), Rotation(normal(96), 32)
    assert_same_gradients(
        lambda ops, x: ops.linear(x, matrix, None, rotation), normal(2, 7, 96), tuned=tuned
    )


@pytest.mark.parametrize("tuned", ["cpu", "cuda", "metal"], indirect=True)
@pytest.mark.parametrize("inputs_each", [1, 2])
def test_the_input_and_the_scales_of_trellis_experts(tuned, inputs_each):
    stack, rotation = (
        replace(coded(LOW, experts=(4,)), bias=normal(4, 170)),
        Rotation(normal(96), 32),
    )
    chosen = mx.array(np.random.default_rng(0).integers(0, 3, (7, 2)), mx.uint32)

    def run(ops, x, scales):
        own = replace(stack, parts={**stack.parts, "output_scales": scales})
        return ops.expert_linear(x, chosen, own, rotation, False)

    scales = stack.parts["output_scales"]
    assert_same_gradients(run, normal(7, inputs_each, 1, 96), scales, tuned=tuned)


def test_the_input_of_dense_experts():
    stack, chosen = kernels.Matrix(normal(4, 20, 64).astype(mx.bfloat16)), mx.arange(12) // 4
    assert_same_gradients(
        lambda ops, x: ops.expert_linear(x, chosen, stack, None, True), normal(12, 1, 64)
    )


def test_a_tall_dense_matrix_is_widened_in_slices(monkeypatch):
    monkeypatch.setattr(gradients, "_WIDENED_AT_ONCE", 64 * 30)
    matrix = kernels.Matrix(normal(100, 64).astype(mx.bfloat16))
    assert_same_gradients(lambda ops, x: ops.linear(x, matrix), normal(2, 7, 64))


def test_heads():
    heads = Heads(4, 2, 32, rope=nn.RoPE(16, base=100), frequencies=100 ** -(mx.arange(8) / 8))
    assert_same_gradients(lambda ops, x: ops.split_heads(x, heads, 3), normal(2, 9, 256))


@pytest.mark.parametrize("mask", ["causal", None, mx.tri(130, 130, 5, dtype=mx.bool_)])
def test_attention(mask):
    q, k, v = (normal(2, heads, 130, 32, seed=i) for i, heads in enumerate((4, 2, 2)))
    assert_same_gradients(lambda ops, *x: ops.attention(*x, 0.2, mask), q, k, v)


def test_losses():
    targets, original = mx.array([3, 0, 1499]), 3 * normal(3, 1500, seed=1)
    assert_same_gradients(lambda ops, x: ops.cross_entropy(x, targets), 3 * normal(3, 1500))
    assert_same_gradients(lambda ops, x: ops.divergence(original, x)[0], 3 * normal(3, 1500))
