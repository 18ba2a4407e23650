"""The operations in dense float64 NumPy, sharing no code with the package."""

import math

import mlx.core as mx
import numpy as np

from mlx_hadamard.kernels import Activation, Norm

ROUNDING = {mx.float32: 1e-5, mx.float16: 1.5e-3, mx.bfloat16: 1.2e-2}


def wide(x):
    return np.array(x.astype(mx.float32), np.float64) if isinstance(x, mx.array) else np.asarray(x)


def normal(*shape, dtype=mx.float32, seed=0):
    return mx.array(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def distance(found, wanted):
    found, wanted = wide(found), wide(wanted)
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) + 1e-300)


def assert_close(found, wanted, tolerance=None):
    """In the norm, and in every entry, so that one wrong value cannot hide among many."""
    tolerance = tolerance or ROUNDING[found.dtype]
    assert distance(found, wanted) <= tolerance
    worst = np.abs(wide(found) - wide(wanted)).max(initial=0)
    assert worst <= 4 * tolerance * np.abs(wide(wanted)).max(initial=0)


def hadamard(x, block):
    matrix = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return (x.reshape(-1, block) @ matrix / math.sqrt(block)).reshape(x.shape)


FUNCTIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def transform(x, before=None, rotation=None, transposed=False):
    x = wide(x)
    if isinstance(before, Norm):
        x = x - before.centred * x.mean(-1, keepdims=True)
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + before.eps) * wide(before.gain)
        x = x if before.shift is None else x + wide(before.shift)
    if isinstance(before, Activation):
        gate, up = np.split(x, 2, axis=-1) if before.gated else (x, 1)
        x = FUNCTIONS[before.function](gate) * up
    if rotation is None:
        return x
    m = wide(rotation.multiplier)
    return hadamard(x, rotation.block) * m if transposed else hadamard(x * m, rotation.block)


def unpack(matrix):
    """The dense weights of an affine matrix, read bit by bit."""
    bits, group = matrix.scheme.bits, matrix.scheme.group_size
    stream = np.unpackbits(np.array(matrix.weight).view(np.uint8), axis=-1, bitorder="little")
    codes = stream.reshape(len(stream), -1, bits) @ 2 ** np.arange(bits)
    return codes * wide(matrix.parts["scales"]).repeat(group, -1) + wide(
        matrix.parts["biases"]
    ).repeat(group, -1)


def log_softmax(x):
    x = wide(x) - wide(x).max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def kl(original, other):
    p, q = log_softmax(original), log_softmax(other)
    return (np.exp(p) * (p - q)).sum(-1)


def rounded(x, scheme):
    """Activations on whole steps: 127 to a group's peak at 8 bits, and 7.35 clipped to 7 at 4."""
    groups, (top, steps) = (
        x.reshape(-1, scheme.group_size),
        {4: (7, 7.35), 8: (127, 127)}[scheme.bits],
    )
    step = np.abs(groups).max(-1, keepdims=True) / steps + 1e-300
    return (np.clip(np.round(groups / step), -top, top) * step).reshape(x.shape)


def attention(q, k, v, scale):
    """Causal, with the queries last."""
    k, v = (wide(x).repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    length, total = q.shape[2], k.shape[2]
    scores = np.where(
        np.tri(length, total, total - length), scale * wide(q) @ k.swapaxes(2, 3), -1e30
    )
    return (np.exp(log_softmax(scores)) @ v).swapaxes(1, 2).reshape(len(q), length, -1)


def window_values(windows):
    hashed = (windows.astype(np.uint64) * 0x51C58871 & 0x8FF88FF8).astype(np.uint32)
    return 4096 * np.ascontiguousarray(hashed[..., None]).view(np.float16).astype(float).sum(-1)


def ring_windows(rings, words, window):
    """(bands, words, columns) to (bands, 64, columns), read bit by bit."""
    stream = np.ascontiguousarray(rings.swapaxes(1, 2)).view(np.uint8)
    bits = np.unpackbits(stream, axis=-1, bitorder="little")
    places = (np.arange(64)[:, None] * words // 2 + np.arange(window)) % (32 * words)
    return (bits[..., places] @ 2 ** np.arange(window)).swapaxes(1, 2)


def unpack_trellis(matrix):
    layout, weight, bands = matrix.trellis, np.array(matrix.weight), []
    for count, words, window in layout.runs:
        rings, weight = np.split(weight, [count * words])
        bands += [*window_values(ring_windows(rings.reshape(count, words, -1), words, window))]
    scales = wide(matrix.parts["cell_scales"]).repeat(layout.group_size, 1)
    rows = np.concatenate(np.array(bands) * scales[:, None])
    rows = (hadamard(rows.T, 32).T if layout.mixed else rows)[: layout.rows]
    rows = rows[np.array(matrix.parts["positions"])] if layout.reordered else rows
    return rows * wide(matrix.parts["output_scales"])[:, None]
