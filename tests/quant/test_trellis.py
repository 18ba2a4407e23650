import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels import Scheme
from mlx_hadamard.quant import feedback
from mlx_hadamard.quant.codecs.protocol import MatrixInfo
from mlx_hadamard.quant.codecs.registry import codec_of, stack
from mlx_hadamard.quant.factors import factorize
from mlx_hadamard.quant.feedback import quantize
from support import oracle
from support.oracle import assert_close, distance, normal, wide


def solved(weight, bits=3, factor=None, **known):
    use = MatrixInfo(weight.shape, **{"effort": "fast"} | known)
    scheme = codec_of(Scheme(bits, 32, "trellis")).fitted(use)
    return quantize(weight, factor, scheme, mx.float16, info=use)


@pytest.mark.parametrize(("bits", "most"), [(2, 1.24), (3, 1.27), (4, 1.34), (6, 1.55)])
def test_the_error_on_gaussian_weights_is_near_the_rate_distortion_bound(bits, most):
    weight = normal(128, 96)
    matrix = solved(weight, bits, effort="default")
    assert 1 < distance(oracle.unpack_trellis(matrix), weight) ** 2 * 4**bits < most
    size = codec_of(matrix.scheme).stored_bytes(weight.shape, mx.float16)
    assert size == sum(x.nbytes for x in matrix.tensors.values()) < weight.size * (bits + 0.2) / 8


def test_error_feedback_keeps_the_outputs_close():
    weight, x = normal(70, 192), normal(2000, 24) @ normal(24, 192) / 5 + 0.3 * normal(2000, 192)
    fed, plain = (solved(weight, factor=f) for f in (factorize(x.T @ x, 32), None))
    errors = [distance(wide(x) @ oracle.unpack_trellis(m).T, x @ weight.T) for m in (fed, plain)]
    assert errors[0] < 0.6 * errors[1]


def test_outliers_are_not_clipped_and_zeros_stay_zero():
    weight = normal(128, 64) * mx.where(mx.arange(128) % 50 == 7, 40, 1)[:, None]
    assert distance(oracle.unpack_trellis(solved(weight)), weight) < 0.1
    assert not oracle.unpack_trellis(solved(mx.zeros((64, 64)))).any()


def test_rows_with_large_gradients_get_less_error():
    weight, gradients = normal(64, 256), np.where(np.arange(64) % 8, 1.0, 256.0)
    # With few bits a code also shrinks the largest rows, and the law below no longer holds.
    matrix = solved(weight, bits=5, gradients=gradients)
    squares = np.square(oracle.unpack_trellis(matrix) - wide(weight))
    assert squares[::8].mean() == pytest.approx(squares[1::8].mean() / 16, rel=0.25)


def test_pieces_of_a_tall_matrix_give_the_same_codes(monkeypatch):
    weight, frequencies = normal(200, 64), np.random.default_rng(0).random(200)
    whole = solved(weight, frequencies=frequencies)
    monkeypatch.setattr(feedback, "_SLICE", 1)
    for name, x in solved(weight, frequencies=frequencies).tensors.items():
        assert mx.array_equal(x, whole.tensors[name])
    assert distance(oracle.unpack_trellis(whole), weight) < 0.16


def test_unequal_rates_stack_unless_the_upper_matrix_ends_inside_a_band():
    upper, lower = solved(normal(64, 64), 2), solved(normal(70, 64), 5)
    wanted = np.concatenate([oracle.unpack_trellis(upper), oracle.unpack_trellis(lower)])
    assert_close(kernels.dequantize(stack([upper, lower]), mx.float32), wanted)
    assert stack([lower, upper]) is None
