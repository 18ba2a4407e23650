"""The embedding and the head, with hot rows and a mean, on this device and on CUDA's kernels."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels import Matrix, Norm, Rotation, Scheme, Table
from support import oracle
from support.matrices import LOW, coded, packed
from support.oracle import assert_close, normal, wide

ROWS, WIDTH, HOT = 170, 96, [0, 3, 64, 65, 169]
TOKENS = [[3, 1, 169], [168, 0, 66]]


@pytest.fixture(params=["this device", "CUDA"])
def ends(request):
    """The two operations, and the dtype that they compute in."""
    if request.param == "CUDA":
        return request.getfixturevalue("on_cuda"), mx.float16
    return kernels, kernels.compute_dtype(mx.float16)


def table(codec, dressed):
    """And the rows that it stands for."""
    if codec == "trellis":
        rows = oracle.unpack_trellis(matrix := coded(LOW, mixed=False, dtype=mx.float16))
    elif codec:
        rows = oracle.unpack(matrix := packed(ROWS, WIDTH, Scheme(codec, 32), mx.float16))
    else:
        rows = wide((matrix := Matrix(normal(ROWS, WIDTH, dtype=mx.float16))).weight)
    if not dressed:
        return Table(matrix), rows
    lost, rotation = packed(5, WIDTH, Scheme(4, 32), mx.float16), Rotation(normal(WIDTH), 32)
    rows[HOT] += oracle.unpack(lost)
    rows = oracle.transform(rows, None, rotation, True) + wide(mean := normal(WIDTH, seed=1))
    return Table(matrix, rotation, (mx.array(HOT, mx.uint32), lost), mean), rows


@pytest.mark.parametrize(("codec", "dressed"), [(3, True), ("trellis", True), (None, False)])
def test_a_token_gets_its_row(ends, codec, dressed):
    (backend, dtype), (own, rows) = ends, table(codec, dressed)
    assert_close(backend.embed(mx.array(TOKENS), own, dtype), rows[np.array(TOKENS)], 1e-3)


@pytest.mark.parametrize(
    ("codec", "dressed", "tokens"), [(3, True, 1), ("trellis", True, 3), (None, False, 1)]
)
def test_logits_are_the_products_with_those_rows(ends, codec, dressed, tokens):
    (backend, dtype), (own, rows) = ends, table(codec, dressed)
    x, norm = normal(1, tokens, WIDTH, dtype=dtype), Norm(normal(WIDTH, dtype=dtype), 1e-5)
    assert_close(backend.unembed(x, own, norm), oracle.transform(x, norm) @ rows.T, 2e-3)
