import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard.rotate.balance import Transform, balancing_scales, seeded_signs
from mlx_hadamard.rotate.residual import groups_of_similar_gain, mixing_matrix
from support.oracle import assert_close, normal, wide


def test_a_layer_and_its_hessian_follow_the_input():
    x, weight = normal(50, 192), normal(7, 192)
    transform = Transform(seeded_signs(192, 0, "layer"), mx.exp(normal(192)), 64)
    seen = wide(transform.of_inputs(x))
    assert_close(mx.array(seen) @ transform.of_weight(weight).T, wide(x) @ wide(weight).T)
    assert_close(transform.of_hessian(x.T @ x), seen.T @ seen)


def test_the_scales_minimize_the_product_of_the_two_energies():
    weights, inputs = np.exp(wide(normal(2, 128)))
    scales = wide(balancing_scales(mx.array(weights), mx.array(inputs)))
    least = np.sqrt(weights * inputs).sum() ** 2  # by Cauchy and Schwarz
    assert (scales**2 @ inputs) * (scales**-2 @ weights) == pytest.approx(least, rel=1e-3)


def test_dead_channels_get_finite_scales():
    for energy in mx.array([0.0, 1.0, 2.0, 0.0]), mx.zeros(4):
        scales = wide(balancing_scales(mx.ones(4), energy))
        assert (scales > 0.1).all() and (scales < 10).all()


@pytest.mark.parametrize("size", [1, 2, 45, 64, 223])
@pytest.mark.parametrize("centred", [False, True])
def test_the_residual_matrix_is_orthogonal_and_spreads_every_channel(size, centred):
    q = mixing_matrix([np.arange(size)], centred, seed=0)
    np.testing.assert_allclose(q @ q.T, np.eye(size), atol=1e-12)
    assert np.abs(q).max() <= (5 if centred else 1.42) / np.sqrt(size)
    if centred:
        np.testing.assert_allclose(q.sum(axis=0), 1, atol=1e-12)


@pytest.mark.parametrize("tolerance", [0, 0.06])
def test_groups_cover_the_channels_and_hold_similar_gains(tolerance):
    gain = np.round(wide(normal(700)) + 2, 1)
    groups = groups_of_similar_gain(gain, tolerance)
    assert sorted(np.concatenate(groups)) == list(range(700)) and len(groups) < 70
    for group in groups:
        assert np.ptp(gain[group]) <= tolerance * abs(gain[group].max() + gain[group].min())
