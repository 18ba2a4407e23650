import itertools
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels import (
    Activation,
    Norm,
    Rotation,
    selfcheck,
    viterbi,
)
from mlx_hadamard.kernels.gpu import backend as gpu
from mlx_hadamard.model_file.trellis import Run
from support import oracle
from support.matrices import HIGH, LOW, coded
from support.oracle import assert_close, normal, wide


@pytest.mark.parametrize(("runs", "mixed"), [(LOW, True), (HIGH, False)])
def test_products_equal_those_of_the_codes_read_bit_by_bit(backend, runs, mixed):
    matrix = replace(coded(runs, 320, mixed=mixed), bias=normal(170))
    norm, rotation = Norm(normal(320), 1e-5), Rotation(mx.sign(normal(320)), 64)
    for rows in 1, 2, 3, 4, 7, 16, 37, 170 if backend is not kernels.reference else 5:
        if (
            getattr(backend, "module", None) is gpu
            and kernels.on_cpu()
            and rows not in (1, 3, 7, 37)
        ):
            continue  # the shim is slow
        x, residual = normal(rows, 320), normal(rows, 170)
        wanted = oracle.transform(x, norm, rotation) @ oracle.unpack_trellis(matrix).T
        found = backend.linear(x, matrix, norm, rotation, residual)
        assert_close(found, wanted + wide(matrix.bias) + wide(residual))


def test_a_wide_layer_in_half_precision(backend):
    matrix, x = coded(LOW, 4288, dtype=mx.bfloat16), normal(1, 2 * 4288, dtype=mx.bfloat16)
    wanted = oracle.transform(x, Activation("silu", True)) @ oracle.unpack_trellis(matrix).T
    assert_close(backend.linear(x, matrix, Activation("silu", True)), wanted)


@pytest.mark.parametrize("first", [2, 5, 8, 11, 14])
def test_every_rate_with_several_tokens_and_tiles_of_columns(backend, first):
    runs = tuple(Run(1, words, min(words // 2 + 10, 16)) for words in range(first, first + 3))
    matrix, x = coded(runs, 544), normal(2, 544)
    assert_close(backend.linear(x, matrix), wide(x) @ oracle.unpack_trellis(matrix).T)


@pytest.mark.skipif(not kernels.on_cpu(), reason="a GPU would compile each case")
@pytest.mark.parametrize("width", [32, 544])
def test_every_rate_in_each_of_the_cpus_tuned_loops(width):
    for first, tokens in itertools.product(range(2, 17, 3), (1, 2, 3, 8)):
        runs = tuple(Run(1, words, min(words // 2 + 10, 16)) for words in range(first, first + 3))
        matrix, x = coded(runs, width), normal(tokens, width)
        assert_close(kernels.linear(x, matrix), wide(x) @ oracle.unpack_trellis(matrix).T)


def test_looking_rows_up(backend):
    matrix, rows = coded(HIGH, mixed=False), np.arange(170).reshape(2, -1)[:, ::-3].copy()
    found = backend.look_up(matrix, mx.array(rows), mx.float32)
    assert_close(found, oracle.unpack_trellis(matrix)[rows])


@pytest.mark.parametrize("tokens", [1, 9])
def test_each_token_goes_through_its_experts(backend, tokens):
    stack = replace(coded(LOW, experts=(3,)), bias=normal(3, 170))
    dense = np.array([oracle.unpack_trellis(stack.rows(expert)) for expert in range(3)])
    x, chosen = normal(tokens, 1, 1, 96), np.random.default_rng(1).integers(0, 3, (tokens, 2))
    wanted = wide(x) @ dense[chosen].swapaxes(-1, -2) + wide(stack.bias)[chosen][..., None, :]
    assert_close(backend.expert_linear(x, mx.array(chosen, mx.uint32), stack, None, False), wanted)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_gradients_of_the_input_and_the_output_scales(tuned, mixed):
    matrix, x, dy = coded(LOW, mixed=mixed), normal(5, 96), normal(5, 170)

    def loss(x, scales):
        scaled = replace(matrix, parts=matrix.parts | {"output_scales": scales})
        return (kernels.linear(x, scaled) * dy).sum()

    with kernels.differentiating(ranges=True) if tuned else kernels.reference_only():
        dx, d_scales = mx.grad(loss, (0, 1))(x, matrix.parts["output_scales"])
    dense = oracle.unpack_trellis(matrix)
    assert_close(dx, wide(dy) @ dense)
    assert_close(
        d_scales, (wide(x) @ dense.T * wide(dy)).sum(0) / wide(matrix.parts["output_scales"])
    )


def least_error(targets, words, window, seam):
    """By dynamic programming from the front, over all rings that start and end in `seam`."""
    windows, strides = np.arange(2**window), np.diff(np.arange(65) * words // 2)
    costs = np.where(np.arange(2 ** (window - strides[-1])) == seam, 0, np.inf)
    for target, stride in zip(targets, strides, strict=True):
        totals = costs[windows % len(costs)] + (target - oracle.window_values(windows)) ** 2
        costs = totals.reshape(-1, 2**stride).min(axis=1)
    return costs[seam]


@pytest.mark.parametrize(("words", "window"), [(2, 8), (5, 9), (9, 11)])
def test_the_search_finds_the_best_ring_through_its_seam(backend, words, window):
    weight, carried, feedback, scales = selfcheck.exact_trellis_sweep(2, 2, 2)
    rings, errors = backend.trellis_sweep(weight, carried, feedback, 2 * scales, words, window)
    windows = oracle.ring_windows(np.array(rings).reshape(2, words, 2), words, window)
    values = 2 * oracle.window_values(windows).reshape(128, 2)
    np.testing.assert_array_equal(errors, wide(weight) - values)
    fed = wide(errors).reshape(2, 64, 2) @ wide(feedback).reshape(2, 2, 2)  # a matrix a band
    targets = wide(weight) + wide(carried) + fed.reshape(128, 2)
    for band, k in itertools.product(range(2), range(2)):
        rows, seam = slice(64 * band, 64 * band + 64), windows[band, -1, k] >> (words + 1) // 2
        wanted = 4 * least_error(targets[rows, k] / 2, words, window, seam)
        assert np.square(targets - values)[rows, k].sum() == pytest.approx(wanted, rel=1e-6)
    wanted = kernels.reference.trellis_sweep(weight, carried, feedback, 2 * scales, words, window)
    assert mx.array_equal(rings, wanted[0])


@pytest.mark.parametrize("words", [2, 3, 4])
def test_the_search_against_every_tiny_ring(monkeypatch, words):
    monkeypatch.setattr(viterbi, "BAND", 8)
    targets, length = normal(40, 8), 4 * words
    rings = np.arange(2**length)[:, None]
    every = (rings | rings << length) >> np.arange(8) * words // 2 & 15
    errors = np.square(wide(targets)[:, None] - oracle.window_values(every)).sum(axis=2)
    found = np.array(viterbi._closest_rings(targets, words, 4))
    ours = np.square(wide(targets) - oracle.window_values(found)).sum(axis=1)
    same_seam = every[:, -1] >> (words + 1) // 2 == found[:, -1:] >> (words + 1) // 2
    np.testing.assert_allclose(ours, np.where(same_seam, errors, np.inf).min(axis=1), rtol=1e-6)
    assert ours.mean() < 1.15 * errors.min(axis=1).mean()
