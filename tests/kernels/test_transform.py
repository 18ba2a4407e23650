import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels import Activation, Norm, Rotation, Scheme
from support import oracle
from support.oracle import assert_close, normal

DTYPES = [mx.float32, mx.float16, mx.bfloat16]
ACTIVATIONS = [Activation(f, gated) for f in oracle.FUNCTIONS for gated in (True, False)]


def rotation(width, block):
    return Rotation(mx.sign(normal(width, seed=1)) * (1 + normal(width, seed=2) ** 2 / 4), block)


@pytest.mark.parametrize(
    ("width", "block"),
    [
        (8, 8),
        (576, 64),
        (13696, 128),
        (768, 256),
        (1536, 512),
        (1024, 1024),
        (4096, 2048),
        (4096, 4096),
    ],
)
def test_every_block_equals_the_dense_matrix(backend, width, block):
    x, r = normal(5, width), rotation(width, block)
    assert_close(backend.transform(x, None, r), oracle.transform(x, None, r))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_dtypes_and_directions(backend, dtype, transposed):
    x, r = normal(3, 7, 960, dtype=dtype), rotation(960, 64)
    y = backend.transform(x, None, r, transposed)
    assert y.dtype == dtype
    assert_close(y, oracle.transform(x, None, r, transposed))


@pytest.mark.parametrize(
    ("width", "block", "dtype"),
    [(576, 64, mx.float32), (2880, 64, mx.bfloat16), (9216, 1024, mx.float16)],
)
@pytest.mark.parametrize("centred", [False, True])
def test_norms(backend, width, block, dtype, centred):
    shift = normal(width, dtype=dtype, seed=4) if centred else None
    norm = Norm(1 + normal(width, dtype=dtype, seed=3), 0.5, centred, shift)
    x, r = 2 + normal(3, width, dtype=dtype), rotation(width, block)
    assert_close(backend.transform(x, norm, r), oracle.transform(x, norm, r))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_are_exact_from_end_to_end_of_their_range(backend, activation):
    gate = mx.concatenate(
        [mx.linspace(-12, 12, 632), mx.array([-1e4, -90, -20, 0, 20, 90, 1e4, 1e-9])]
    )
    x = mx.concatenate([gate, mx.full((640,), 2.0)]) if activation.gated else gate
    found, wanted = backend.transform(x[None], activation), oracle.transform(x[None], activation)
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=5e-6)  # the two GELUs differ by 5e-4


@pytest.mark.parametrize(
    ("activation", "dtype"), list(zip(ACTIVATIONS, DTYPES * 2, strict=True)), ids=str
)
def test_activation_then_rotation(backend, activation, dtype):
    x, r = 3 * normal(11, 320 * (1 + activation.gated), dtype=dtype), rotation(320, 64)
    assert_close(backend.transform(x, activation, r), oracle.transform(x, activation, r))


def test_views_with_strides_and_odd_offsets(backend):
    r, whole = rotation(576, 64), normal(9, 1160)
    views = whole[::2, :576], whole[:, 3:1155:2], whole[::-1, 5:581], normal(576, 4).T
    for x in (*views, whole.flatten()[1:577], mx.broadcast_to(whole[0, :576], (3, 576))):
        assert_close(backend.transform(x, None, r), oracle.transform(x, None, r))


def test_float16_does_not_overflow_inside(backend):
    x = mx.zeros((1, 960), mx.float16).at[0, ::64].add(60000)
    y = backend.transform(x, None, Rotation(mx.full((960,), 4.0), 64))
    assert_close(y, np.full((1, 960), 30000.0))


@pytest.mark.parametrize("shape", [(0, 64), (2, 0, 64)])
@pytest.mark.parametrize("before", [None, Norm(mx.ones(64), 1e-5), Activation("silu", False)])
def test_empty_input(shape, before):
    y = kernels.transform(mx.zeros(shape), before, rotation(64, 64))
    mx.eval(y)
    assert y.shape == shape


@pytest.mark.parametrize(("width", "block"), [(7, 1), (6, 2), (20, 4), (8192, 8192)])
def test_sizes_that_a_kernel_may_decline(width, block):
    x, r = normal(2, width), rotation(width, block)
    y = kernels.transform(x, None, r)
    assert_close(kernels.transform(y, None, Rotation(1 / r.multiplier, block), True), x)
    if block < 8:
        assert_close(y, oracle.transform(x, None, r))


@pytest.mark.skipif(
    kernels.on_cpu()
    or mx.device_info().get("total_memory", mx.device_info().get("memory_size")) < 30e9,
    reason="needs a GPU with 30 GB",
)
@pytest.mark.parametrize("before", [None, Norm(mx.ones(4096), 1e-5), Activation("silu", True)])
def test_a_tensor_above_4_gib(before):
    width = 8192 if isinstance(before, Activation) else 4096
    rows, few, r = 2**19 + 35, normal(7, width, dtype=mx.bfloat16), rotation(4096, 64)
    x = mx.contiguous(mx.broadcast_to(few, (rows // 7 + 1, 7, width)))
    assert x.nbytes > 2**32 and x.size > 2**31
    y = kernels.backend().transform(x, before, r)
    for index in 0, len(x) // 2, len(x) - 1:
        assert_close(y[index : index + 1][0], oracle.transform(few, before, r))


@pytest.mark.parametrize(("scheme", "rotated"), [(Scheme(4, 64), True), (Scheme(8, 32), False)])
def test_rounding_comes_last(backend, scheme, rotated):
    x, rotation = normal(5, 192), Rotation(mx.sign(normal(192)), 64) if rotated else None
    x[1] = 0
    wanted = oracle.rounded(oracle.transform(x, None, rotation), scheme)
    assert_close(backend.transform(x, None, rotation, False, scheme), wanted)
