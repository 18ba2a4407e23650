import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels.cpu import build, library, structs
from support.oracle import assert_close, normal, wide

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not kernels.on_cpu(), reason="Linux CPU")


@pytest.mark.parametrize("variant", build.variants())
def test_every_instruction_set_gives_the_same_results_on_three_threads(variant):
    if variant not in build.supported_variants():
        pytest.skip("this processor cannot run it")
    command = [sys.executable, "-m", "pytest", "-qx", "-n0", Path(__file__).parent, "-k"]
    done = subprocess.run(
        [*command, "tuned or test_linear"],
        env=os.environ | {"MLX_HADAMARD_CPU": variant, "OMP_NUM_THREADS": "3"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("blas", ["", "mlx"])
def test_mlx_gets_the_fast_blas_even_after_it_has_used_its_own_unless_told_not_to(blas):
    # The two round differently, so the bits tell which one ran.
    script = """
import os, mlx.core as mx, numpy as np
a = np.random.default_rng(0).standard_normal((256, 1024), np.float32)
product = lambda: np.array(mx.array(a) @ mx.array(a.T.copy()))
before = product()
import mlx_hadamard
mlx_hadamard.hadamard_transform(mx.ones(8))
assert np.array_equal(before, product()) == (os.environ["MLX_HADAMARD_BLAS"] == "mlx")
np.testing.assert_allclose(product(), a.astype(float) @ a.T, atol=2e-3)
"""
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", script],
        check=True,
        env=os.environ | {"MLX_HADAMARD_BLAS": blas},
    )


def test_threads_share_the_kernels():
    matrix = kernels.Matrix(normal(300, 256))
    mx.eval(matrix.weight)

    def work(seed):
        x = normal(1 + seed % 9, 256, seed=seed)
        assert_close(kernels.linear(x, matrix), wide(x) @ wide(matrix.weight).T)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("MLX_HADAMARD_CPU", "sse9")
    with pytest.raises(OSError, match="sse9"):
        library.variant()


def test_a_struct_of_another_size_than_in_c_is_refused(monkeypatch):
    monkeypatch.setitem(structs._STRUCTS, "norm", structs._STRUCTS["rotation"])
    with pytest.raises(OSError, match="struct norm"):
        structs.check_sizes(library.load())
