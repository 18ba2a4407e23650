import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_hadamard.kernels import CachedTokens, Heads, Norm, Scheme, affine_matrix
from support import oracle
from support.oracle import assert_close, normal, wide


def turned(x, frequencies, offsets):
    pairs = len(frequencies)
    positions = np.reshape(offsets, (-1, 1, 1, 1)) + np.arange(x.shape[2])[:, None]
    z = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * np.exp(1j * positions * frequencies)
    return np.concatenate([z.real, z.imag, x[..., 2 * pairs :]], axis=-1)


@pytest.mark.parametrize(
    ("keys", "interleaved", "normed", "dims", "offsets"),
    [(1, False, False, 80, 7), (3, False, True, 80, [2, 30]), (3, True, False, 20, 0)],
)
def test_split_heads(backend, keys, interleaved, normed, dims, offsets):
    frequencies = 100.0 ** -(np.arange(0, dims, 2) / dims)
    norms = [Norm(normal(80, seed=i), 1e-3) if normed else None for i in range(2)]
    heads = Heads(3, keys, 80, interleaved, *norms, nn.RoPE(dims, base=100), mx.array(frequencies))
    qkv = normal(2, 5, (3 + 2 * keys) * 80)
    by_head = wide(qkv).reshape(2, 5, -1, 80).swapaxes(1, 2)
    q, k, v = (
        [by_head[:, i::3] for i in range(3)] if interleaved else np.split(by_head, [3, 3 + keys], 1)
    )
    q, k = (
        turned(oracle.transform(x, n), frequencies, offsets)
        for x, n in zip((q, k), norms, strict=True)
    )
    found = backend.split_heads(
        qkv, heads, offsets if isinstance(offsets, int) else mx.array(offsets)
    )
    for part, wanted in zip(found, (q, k, v), strict=True):
        assert_close(part, wanted, 2e-5)


@pytest.mark.parametrize(
    ("length", "total", "sizes"),
    [
        (1, 50, (32, 32)),
        (7, 7, (32, 32)),
        (130, 200, (32, 32)),
        (5, 514, (24, 48)),  # on the CPU, three tokens see nothing of the last span
        (2, 8300, (16, 16)),  # the spans grow
        (1, 9, (20, 20)),
    ],
)
@pytest.mark.parametrize("mask", ["none", "causal", "window"])
@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_attention(backend, length, total, sizes, mask, softcap):
    q = normal(2, 6, length, sizes[0])
    k, v = (  # as a cache gives them
        normal(2, 2, total + 56, size, seed=i)[:, :, :total] for i, size in enumerate(sizes, 1)
    )
    age = np.arange(total - length, total)[:, None] - np.arange(total)
    allowed = {"none": age > -999, "causal": age >= 0, "window": (age >= 0) & (age < 5)}[mask]
    given = {"none": None, "causal": "causal", "window": mx.array(allowed)}[mask]
    scores = 0.3 * wide(q) @ wide(k).repeat(3, 1).swapaxes(2, 3)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    weights = np.exp(oracle.log_softmax(np.where(allowed, scores, -1e9)))
    wanted = (weights @ wide(v).repeat(3, 1)).swapaxes(1, 2).reshape(2, length, -1)
    assert_close(backend.attention(q, k, v, 0.3, given, softcap), wanted)


def packed_tokens(size, bits, near, far, dtype, seed):
    """Tokens in buffers with room to spare, and what they stand for."""
    group = min(size, 64)
    arrays = mx.quantize(normal(2, 2, 384, size, dtype=mx.bfloat16, seed=seed), group, bits)
    precise, offsets = (normal(2, 2, n, size, dtype=dtype, seed=seed) for n in (near, 3))
    multiplier = mx.exp(0.3 * normal(2, 2, 1, size)) * mx.sign(normal(size, seed=seed))
    flat = affine_matrix(Scheme(bits, group), *(x.flatten(0, 2) for x in arrays))
    dense = oracle.hadamard(oracle.unpack(flat), group).reshape(2, 2, 384, size) / wide(multiplier)
    dense = np.concatenate([(dense + wide(offsets).repeat(128, 2))[:, :, :far], wide(precise)], 2)
    packed = affine_matrix(flat.scheme, *arrays)
    return CachedTokens(precise, packed, offsets, multiplier, far), dense


@pytest.mark.parametrize(
    ("size", "bits", "length", "far", "dtype"),
    [
        (32, (2, 8), 1, 32, mx.float32),
        (128, (3, 4), 1, 288, mx.bfloat16),
        (256, (4, 3), 1, 128, mx.float32),
        (64, (4, 4), 20, 160, mx.float32),
    ],
)
def test_attention_over_a_packed_cache(backend, size, bits, length, far, dtype):
    if length > 1 and hasattr(getattr(backend, "module", None), "has_qqmm"):
        pytest.skip("the GPU kernel takes one token")
    q = normal(2, 6, length, size, dtype=dtype)
    (keys, k), (values, v) = (packed_tokens(size, n, 37, far, dtype, i) for i, n in enumerate(bits))
    found = backend.packed_attention(q, keys, values, 0.1)
    assert_close(found, oracle.attention(q, k, v, 0.1), 2e-5 if dtype == mx.float32 else None)
