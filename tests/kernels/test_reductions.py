import mlx.core as mx
import numpy as np
import pytest
from support import oracle
from support.oracle import assert_close, normal, wide

from mlx_hadamard.kernels import Grid, reference, selfcheck


@pytest.mark.parametrize("shift", [0, 900])
def test_cross_entropy(backend, shift):
    logits, targets = 4 * normal(9, 5003) + shift, np.arange(9) * 601
    wanted = -oracle.log_softmax(logits)[np.arange(9), targets]
    assert_close(backend.cross_entropy(logits, mx.array(targets)), wanted)


def test_divergence(backend):
    a = 4 * normal(9, 5003)
    b = a + 2 * normal(9, 5003, seed=1)
    kl, agree = backend.divergence(a, b)
    assert_close(kl, oracle.kl(a, b))
    assert agree.tolist() == (wide(a).argmax(1) == wide(b).argmax(1)).tolist()
    assert 0 < sum(agree.tolist()) < 9


def test_divergence_of_nearly_equal_logits_is_not_lost_in_rounding(backend):
    a = 3 * normal(9, 50000) + 100
    b = a + 3e-3 * normal(9, 50000, seed=1)
    assert_close(backend.divergence(a, b)[0], oracle.kl(a, b), 0.02)
    assert backend.divergence(a, a)[0].tolist() == [0] * 9


def test_sampling_inverts_the_distribution(backend):
    logits, uniform = 3 * normal(3000), (np.arange(200) + 0.5) / 200
    wanted = np.searchsorted(np.exp(oracle.log_softmax(logits)).cumsum(), uniform)
    found = backend.sample(mx.tile(logits, (200, 1)), mx.array(uniform))
    assert np.mean(np.array(found) == wanted) > 0.98


@pytest.mark.parametrize("width", [5, 130, 1601])
def test_gram(backend, width):
    x = normal(33, width)
    assert_close(backend.gram(x), wide(x).T @ wide(x))


def test_rounding_moments(backend):
    weight, importance = normal(19, 128), mx.abs(normal(128))
    scales, biases = mx.full((19, 2), 0.5), mx.full((19, 2), -1.75)
    q = np.clip(np.round((wide(weight) + 1.75) * 2), 0, 7)
    e = wide(weight) - (q / 2 - 1.75)
    wanted = np.array([e * e, e, e * q, q, q * q]) * wide(importance)
    found = backend.rounding_moments(weight, importance, scales, biases, Grid(3, 64))
    assert_close(found, wanted.reshape(5, 19, 2, 64).sum(-1))


@pytest.mark.parametrize("grid", [Grid(3, 64), Grid(4, 32, "mxfp4")])
def test_sweep(backend, grid):
    arrays = selfcheck.exact_sweep(48, 131)
    arrays = arrays[0], arrays[1] + 2.0**-7, *arrays[2:]  # no value lies halfway between levels
    weight, carried, feedback, groups, scales, biases = map(wide, arrays)
    halves = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels = np.arange(8.0) if grid.mode == "affine" else np.concatenate([halves, -halves])
    chosen, errors = np.zeros_like(weight), np.zeros_like(weight)
    for k, group in enumerate(groups.astype(int)):
        target = weight[k] + carried[k] + feedback[:k, k] @ errors[:k]
        values = levels[:, None] * scales[group] + biases[group]
        chosen[k] = levels[np.abs(values - target).argmin(0)]
        errors[k] = weight[k] - (chosen[k] * scales[group] + biases[group])
    found = backend.sweep(*arrays, grid)
    np.testing.assert_array_equal(found[0], chosen)
    assert_close(found[1], errors)


def test_exact_matmul_has_float32_precision():
    a, b = normal(64, 256), normal(256, 64, seed=1)
    assert_close(reference.exact_matmul(a, b), wide(a) @ wide(b), 2e-6)
