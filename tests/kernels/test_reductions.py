import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard.kernels import Scheme, reference, selfcheck
from support import oracle
from support.oracle import assert_close, normal, wide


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


@pytest.mark.parametrize(
    ("scheme", "candidates"),
    [(Scheme(3, 64), 64), (Scheme(2, 128), 70), (Scheme(4, 32, "mxfp4"), 11)],
)
def test_sweep(backend, scheme, candidates):
    weight, carried, *rest = selfcheck.exact_sweep(9, scheme.group_size, candidates, 3)
    arrays = weight, carried + 2.0**-5, *rest  # no value lies halfway between levels
    weight, carried, feedback, pivots, scales, biases = map(wide, arrays)
    halves = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels = np.arange(2.0**scheme.bits) if scheme.mode == "affine" else np.append(halves, -halves)

    def attempt(row, index):
        values = levels * scales[row, index] + biases[row, index]
        cost, chosen, errors, own = 0, [], [], np.split(feedback, 3)[row // 3]
        for k in range(scheme.group_size):
            target = weight[row, k] + carried[row, k] + own[:k, k] @ errors
            nearest = np.abs(values - target).argmin()
            cost += np.split(pivots, 3)[row // 3][k] * (target - values[nearest]) ** 2
            chosen.append(levels[nearest])
            errors.append(weight[row, k] - values[nearest])
        return cost, index, chosen, errors

    best = [min(attempt(row, index) for index in range(candidates)) for row in range(9)]
    _, choices, chosen, errors = zip(*best, strict=True)
    for found, wanted in zip(
        backend.sweep(*arrays, scheme), (chosen, errors, choices), strict=True
    ):
        np.testing.assert_array_equal(found, wanted)


def test_exact_matmul_has_float32_precision():
    a, b = normal(64, 256), normal(256, 64, seed=1)
    assert_close(reference.exact_matmul(a, b), wide(a) @ wide(b), 2e-6)
