import warnings
from dataclasses import replace

import mlx.core as mx
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels import Rotation, dispatch, selfcheck
from mlx_hadamard.kernels.gpu import backend as gpu
from mlx_hadamard.kernels.gpu import jit, launches
from support import oracle
from support.oracle import assert_close, normal


@pytest.fixture
def on_gpu(request, monkeypatch):
    """The GPU back end, real or shimmed, with no kernel trusted yet."""
    if kernels.on_cpu():
        request.getfixturevalue("shimmed_metal")
    monkeypatch.setattr(dispatch, "backend", lambda: gpu)
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(selfcheck, "failures", [])
    jit._metal_kernel.cache_clear()
    yield
    jit._metal_kernel.cache_clear()


def falls_back_with_one_warning(cause):
    x = normal(3, 128)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for block in 64, 64, 128:
            rotation = Rotation(mx.sign(normal(128)), block)
            assert_close(kernels.transform(x, None, rotation), oracle.transform(x, None, rotation))
    assert len(caught) == 1
    assert cause in str(caught[0].message) and "doctor" in str(caught[0].message)


def broken(monkeypatch, **constants):
    working = launches.transform

    def transform(*arguments):
        made = working(*arguments)
        return replace(made, constants=made.constants | constants)

    monkeypatch.setattr(launches, "transform", transform)


def test_a_kernel_with_wrong_results_falls_back(on_gpu, monkeypatch):
    broken(monkeypatch, BLOCK_SCALE=0.3)
    falls_back_with_one_warning("relative error")


def test_a_kernel_that_does_not_compile_falls_back(on_gpu, monkeypatch):
    broken(monkeypatch, ITEMS=-1)
    falls_back_with_one_warning("self-check")


def test_a_nan_is_a_mismatch():
    assert selfcheck.mismatch([mx.array([float("nan"), 1.0])], [mx.array([1.0, 1.0])])
