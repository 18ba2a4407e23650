import sys

import mlx.core as mx
import pytest

import support.shims.nvrtc
from mlx_hadamard import kernels
from mlx_hadamard.kernels import reference, selfcheck
from mlx_hadamard.kernels.gpu import backend as gpu
from mlx_hadamard.kernels.gpu import nvrtc
from support.shims import metal_shim


@pytest.fixture
def shimmed_metal(monkeypatch):
    if sys.platform != "linux" or not kernels.on_cpu() or metal_shim.compiler() is None:
        pytest.skip("the shim needs Linux, a C++ compiler and no GPU")
    monkeypatch.setattr(mx.fast, "metal_kernel", metal_shim.metal_kernel)
    monkeypatch.setattr(selfcheck, "wins", lambda *_: True)  # the shim is always the slower
    return gpu


class Strict:
    """A back end's own kernels. One that declines its input gives None, and fails the test."""

    def __init__(self, module):
        self.module = module

    def __getattr__(self, name):
        return getattr(self.module, name, None) or pytest.skip(f"this back end has no {name}")


@pytest.fixture(params=["reference", "tuned", "metal"])
def backend(request, monkeypatch):
    monkeypatch.setattr(selfcheck, "failures", [])
    if request.param == "metal":
        yield Strict(request.getfixturevalue("shimmed_metal"))
    elif request.param == "tuned":
        yield Strict(kernels.backend() or pytest.skip("this device has no fast kernels"))
    else:
        kernels.backend()  # for its BLAS
        yield reference
    assert not selfcheck.failures


@pytest.fixture
def cuda_compiler(monkeypatch, tmp_path):
    """NVRTC with an empty cache. Without a GPU, it compiles for an H100."""
    if sys.platform != "linux":
        pytest.skip("NVRTC needs Linux")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if not kernels.on_cuda():
        monkeypatch.setattr(nvrtc, "_library", support.shims.nvrtc.library)
        monkeypatch.setattr(nvrtc, "architecture", lambda: 90)
    return nvrtc
