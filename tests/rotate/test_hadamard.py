import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import InputError, hadamard_transform
from support import oracle
from support.oracle import assert_close, normal, wide


@pytest.mark.parametrize("seed", range(25))
def test_any_width_keeps_the_norm_and_is_undone_by_the_inverse(seed):
    rng = np.random.default_rng(seed)
    block = 2 ** int(rng.integers(0, 9))
    width = block * int(rng.choice([1, 3, 5, 7, 9, 15, 45]))  # 20·2ᵏ and 28·2ᵏ are among these
    x, signs = (
        normal(*rng.integers(1, 4, rng.integers(0, 3)).tolist(), width),
        mx.sign(normal(width, seed=1)),
    )
    y = hadamard_transform(x, signs, block=block)
    assert_close(y, oracle.hadamard(wide(x) * wide(signs), block))
    assert np.linalg.norm(wide(y)) == pytest.approx(np.linalg.norm(wide(x)), rel=1e-5)
    assert_close(hadamard_transform(y, signs, block=block, inverse=True), x)


@pytest.mark.parametrize(("width", "block"), [(576, 64), (960, 64), (80, 16), (7, 1), (4096, 64)])
def test_the_default_block(width, block):
    x = normal(2, width)
    assert_close(hadamard_transform(x), oracle.hadamard(wide(x), block))


@pytest.mark.parametrize("width", [160, 448, 576])
@pytest.mark.parametrize("inverse", [False, True])
def test_the_gradient_is_the_transpose(width, inverse):
    x, signs, weights = normal(3, width), mx.sign(normal(width)), normal(3, width, seed=1)
    gradient = mx.grad(
        lambda x: (hadamard_transform(x, signs, 32, inverse=inverse) * weights).sum()
    )
    w, s = wide(weights), wide(signs)
    assert_close(gradient(x), oracle.hadamard(w * s, 32) if inverse else oracle.hadamard(w, 32) * s)


def test_under_compile_and_vmap():
    signs = mx.sign(normal(192))
    for wrapped in mx.compile, mx.vmap:
        run = wrapped(lambda x: hadamard_transform(x, signs))
        for seed in range(2):
            x = normal(3, 192, seed=seed)
            assert_close(run(x), oracle.hadamard(wide(x) * wide(signs), 64))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((mx.ones(576), None, 576), "power of two"),
        ((mx.ones(576), None, 128), "divides the width 576"),
        ((mx.ones(64), None, 0), "power of two"),
        ((mx.ones(64), mx.ones(32)), r"shape \(64,\)"),
        ((mx.arange(64),), "int32"),
        ((mx.array(1.0),), "at least one axis"),
    ],
)
def test_bad_arguments_are_refused(arguments, said):
    with pytest.raises(InputError, match=said):
        hadamard_transform(*arguments)
