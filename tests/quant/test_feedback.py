import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard.kernels import Scheme, dequantize
from mlx_hadamard.quant import feedback
from mlx_hadamard.quant.codecs.packing import pack_bits
from mlx_hadamard.quant.codecs.protocol import MatrixInfo
from mlx_hadamard.quant.codecs.registry import codec_of
from mlx_hadamard.quant.covariance import Covariance
from mlx_hadamard.quant.factors import factorize
from mlx_hadamard.quant.feedback import quantize, quantize_each
from support import oracle
from support.oracle import distance, normal, wide

SCHEMES = [Scheme(bits, 64) for bits in (2, 3, 4, 5, 6, 8)]
SCHEMES += [Scheme(4, 32, "mxfp4"), Scheme(4, 16, "nvfp4"), Scheme(8, 32, "mxfp8")]


def correlated(tokens, width):
    return (normal(tokens, 24) @ normal(24, width)) / 5 + 0.3 * normal(tokens, width)


def solved(weight, x, scheme, dtype=mx.float16):
    return dequantize(
        quantize(weight, factorize(x.T @ x, scheme.group_size), scheme, dtype), mx.float32
    )


def rounded(weight, scheme):
    settings = dict(group_size=scheme.group_size, bits=scheme.bits, mode=scheme.mode)
    return mx.dequantize(*mx.quantize(weight, **settings), **settings, dtype=mx.float32)


@pytest.mark.parametrize("seed", range(18))
def test_mlx_reads_back_the_codes_that_were_packed(seed):
    rng, bits = np.random.default_rng(seed), (2, 3, 4, 5, 6, 8)[seed % 6]
    codes = rng.integers(0, 2**bits, (rng.integers(1, 9), 32 * rng.integers(1, 9)), np.uint8)
    ones = mx.ones((len(codes), codes.shape[1] // 32))
    unpacked = mx.dequantize(pack_bits(mx.array(codes), bits), ones, 0 * ones, 32, bits)
    np.testing.assert_array_equal(unpacked, codes)


def test_the_codes_are_those_of_gptq_as_published():
    weight, x = normal(9, 192), correlated(500, 192)
    result = quantize(weight, factorize(x.T @ x, 64, 0.01), Scheme(3, 64), mx.float16)
    scales, biases = (
        wide(part).repeat(64, 1) for part in (result.parts["scales"], result.parts["biases"])
    )
    w, hessian = wide(weight), wide(x).T @ wide(x)
    inverse = np.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * np.eye(192))
    wanted = np.zeros_like(w)
    diagonal = hessian.diagonal()
    for j in np.lexsort([-diagonal, -diagonal.reshape(3, 64).sum(1).repeat(64)]):
        level = np.clip(np.round((w[:, j] - biases[:, j]) / scales[:, j]), 0, 7)
        wanted[:, j] = level * scales[:, j] + biases[:, j]
        w = w - np.outer((w[:, j] - wanted[:, j]) / inverse[j, j], inverse[j])
        inverse = inverse - np.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    np.testing.assert_allclose(oracle.unpack(result), wanted, atol=1e-9)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_outputs_are_much_closer_than_after_plain_rounding(scheme):
    weight, (x, unseen) = normal(70, 192), mx.split(correlated(2000, 192), 2)
    errors = [
        distance(unseen @ w.T, unseen @ weight.T)
        for w in (solved(weight, x, scheme), rounded(weight, scheme))
    ]
    assert errors[0] < 0.65 * errors[1]


def test_few_tokens_and_a_dead_channel_are_no_worse_than_plain_rounding():
    weight, x = normal(70, 192), correlated(10, 192) * (mx.arange(192) != 5)
    ours, plain = solved(weight, x, Scheme(4, 64)), rounded(weight, Scheme(4, 64))
    assert distance(x @ ours.T, x @ weight.T) < distance(x @ plain.T, x @ weight.T)
    assert distance(ours, weight) < 0.2


@pytest.mark.parametrize("hessian", [mx.zeros((64, 64)), mx.full((64, 64), float("nan"))])
def test_a_hessian_that_says_nothing_gives_no_factor(hessian):
    assert factorize(hessian, 64) is None


def test_only_an_indefinite_hessian_of_a_stack_is_damped_until_it_factors():
    indefinite = mx.eye(64) + 0.5 * (normal(64, 64) + normal(64, 64).T) * (1 - mx.eye(64))
    hessians = mx.stack([indefinite, normal(64, 200) @ normal(64, 200).T])
    found = factorize(hessians, 64)
    parts = hessians, found.order, found.upper, found.pivots, found.units
    for hessian, order, upper, pivots, unit in zip(*parts, strict=True):
        rebuilt = wide(upper) * wide(pivots) @ wide(upper).T
        added = rebuilt - wide(hessian[order][:, order] / unit)
        np.testing.assert_allclose(added, added[0, 0] * np.eye(64), atol=1e-3)
        assert (added[0, 0] > 1) == (np.linalg.eigvalsh(wide(hessian)).min() < 0)


@pytest.mark.parametrize("scheme", [Scheme(2, 64), Scheme(4, 64), Scheme(4, 32, "mxfp4")], ids=str)
def test_equal_weights_and_zero_rows_are_exact(scheme):
    weight = mx.stack([mx.zeros(128), mx.full((128,), 0.75), mx.repeat(mx.array([-3.0, 0.0]), 64)])
    np.testing.assert_array_equal(solved(weight, correlated(300, 128), scheme), weight)


def test_slices_of_a_tall_matrix_give_the_same_codes(monkeypatch):
    weight, x = normal(70, 128), correlated(300, 128)
    whole = solved(weight, x, Scheme(4, 64))
    monkeypatch.setattr(feedback, "_SLICE", 128 * 32)
    assert (solved(weight, x, Scheme(4, 64)) == whole).mean() > 0.99


@pytest.mark.parametrize("asked", [Scheme(3, 64), SCHEMES[-2], Scheme(3, 32, "trellis")], ids=str)
def test_matrices_side_by_side_get_the_codes_that_each_gets_alone(asked):
    use, size = MatrixInfo((100, 128), effort="fast"), asked.group_size
    scheme, weights = codec_of(asked).fitted(use), list(normal(3, 100, 128))
    first, last = (x.T @ x for x in (correlated(300, 128), correlated(200, 128)[:, ::-1]))
    hessians = mx.stack([first, mx.zeros_like(first), last])
    together = quantize_each(
        weights, factorize(hessians, size), scheme, mx.float16, infos=[use] * 3
    )
    for weight, hessian, found in zip(weights, hessians, together, strict=True):
        alone = quantize(weight, factorize(hessian, size), scheme, mx.float16, info=use)
        assert (dequantize(found, mx.float32) == dequantize(alone, mx.float32)).mean() > 0.9


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_codec_knows_its_tensors_and_their_bytes(scheme):
    matrix, codec = quantize(normal(7, 192), None, scheme, mx.float16), codec_of(scheme)
    assert tuple(matrix.parts) == codec.parts
    assert sum(x.nbytes for x in matrix.tensors.values()) == codec.stored_bytes(
        (7, 192), mx.float16
    )


def with_covariance(rows, height, scale=1.0):
    """Gradients of low rank, each slab's part of their covariance, and what knows of it."""
    g = wide(correlated(900, rows)) * scale
    slabs = np.stack([x.T @ x / 900 for x in np.split(g, rows // height, axis=1)])
    return g, Covariance(mx.array(slabs, mx.float32), np.arange(rows).reshape(-1, height))


def test_feedback_between_rows_is_gptq_on_weights_that_take_up_earlier_errors():
    weight, x, scheme = normal(128, 192), correlated(500, 192), Scheme(3, 64)
    factors, (_, found) = factorize(x.T @ x, 64), with_covariance(128, 64)
    info = MatrixInfo(weight.shape, covariance=found)
    result, exact = oracle.unpack(quantize(weight, factors, scheme, mx.float16, info)), wide(weight)
    for rows, slab in zip(found.rows, wide(found.slabs), strict=True):
        order = np.argsort(-slab.diagonal() * np.square(exact[rows]).mean(axis=1))
        for at in range(0, 64, 4):  # the best of all that the rows to come could do, by themselves
            done, left = order[:at], order[at:]
            errors = exact[rows[done]] - result[rows[done]]
            shifts = np.linalg.solve(slab[left][:, left], slab[left][:, done] @ errors)
            aims = mx.array(exact[rows[left[:4]]] + shifts[:4], mx.float32)
            alone = oracle.unpack(quantize(aims, factors, scheme, mx.float16))
            assert np.isclose(result[rows[left[:4]]], alone, atol=1e-6).mean() > 0.9


@pytest.mark.parametrize("asked", [Scheme(3, 64), SCHEMES[-2], Scheme(3, 32, "trellis")], ids=str)
def test_feedback_between_rows_lowers_the_error_that_the_gradients_see(asked, monkeypatch):
    monkeypatch.setattr(feedback, "_SLICE", 1)
    weight, x = normal(512, 64), correlated(500, 64)
    g, found = with_covariance(512, 256, np.exp(np.random.default_rng(0).normal(0, 0.5, 512)))
    factors, errors = factorize(x.T @ x, asked.group_size), []
    for known in found, None:
        info = MatrixInfo(weight.shape, effort="fast", gradients=g.var(axis=0), covariance=known)
        packed = quantize(weight, factors, codec_of(asked).fitted(info), mx.float16, info)
        errors.append(
            np.square(g @ wide(weight - dequantize(packed, mx.float32)) @ wide(x).T).sum()
        )
    assert errors[0] < 0.7 * errors[1]


def test_matrices_side_by_side_may_share_a_covariance():
    weights, scheme, (_, found) = list(normal(2, 128, 128)), Scheme(4, 64), with_covariance(128, 64)
    info = MatrixInfo((2, 128, 128), covariance=found)
    hessians = mx.stack([x.T @ x for x in (correlated(300, 128), correlated(200, 128)[:, ::-1])])
    together = quantize_each(weights, factorize(hessians, 64), scheme, mx.float16, infos=[info] * 2)
    for weight, hessian, packed in zip(weights, hessians, together, strict=True):
        alone = quantize(weight, factorize(hessian, 64), scheme, mx.float16, info)
        assert (oracle.unpack(packed) == oracle.unpack(alone)).mean() > 0.9
