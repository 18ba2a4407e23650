import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard.kernels import Scheme
from mlx_hadamard.quant import feedback
from mlx_hadamard.rotate import rows
from mlx_hadamard.rotate.balance import Transform, seeded_signs
from support.oracle import normal, wide

TRANSFORM = Transform(seeded_signs(128, 0, "x"), mx.linspace(0.5, 2, 128), 64)


@pytest.fixture(params=["matrix", "strided stack"])
def pair(request, monkeypatch):
    """Lazy rows, and the same computed at once."""
    monkeypatch.setattr(rows, "_VALUES_AT_ONCE", 7 * 128)
    stored, mean = normal(3, 20, 128, dtype=mx.bfloat16)[:, 10:], normal(128)
    stored = stored.reshape(30, 128) if request.param == "matrix" else stored
    lazy = rows.rows_of(stored).then(lambda x: x - mean).then(TRANSFORM.of_weight)
    return lazy, TRANSFORM.of_weight(stored - mean)


@pytest.mark.parametrize(
    "index", [slice(None), slice(8, 23), slice(25, 99), slice(1, None, 4), mx.array([29, 0, 10, 0])]
)
def test_any_rows_are_those_of_the_whole(pair, index):
    lazy, whole = pair
    np.testing.assert_array_equal(wide(lazy[index]), wide(whole.reshape(30, 128)[index]))


def test_the_whole_and_its_matrices(pair):
    lazy, whole = pair
    np.testing.assert_array_equal(wide(lazy.whole(mx.float16)), wide(whole.astype(mx.float16)))
    np.testing.assert_array_equal(wide(lazy.matrix(1, 3)[:]), wide(whole.reshape(3, 10, 128)[1]))


def test_the_solver_reads_a_slice_at_a_time(monkeypatch):
    monkeypatch.setattr(feedback, "_SLICE", 128)
    weight, heights = normal(40, 128), []
    lazy = rows.rows_of(weight).then(lambda x: heights.append(len(x)) or x)
    ours, plain = (feedback.quantize(x, None, Scheme(4, 64), mx.float16) for x in (lazy, weight))
    assert sum(heights) == 40 and max(heights) <= 16
    assert mx.array_equal(ours.weight, plain.weight)
