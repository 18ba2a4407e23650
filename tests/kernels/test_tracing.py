import ctypes

import mlx.core as mx
import pytest

from mlx_hadamard.kernels import tracing


@pytest.fixture(params=["this release", "another release"])
def detector(request, monkeypatch):
    if request.param == "another release":
        monkeypatch.setattr(mx, "__version__", "0.99.0")
        monkeypatch.setattr(ctypes, "PyDLL", None)  # its C++ must not be touched
    return tracing._detector.__wrapped__()


@pytest.mark.parametrize("transformation", [mx.grad, mx.vmap, mx.compile])
def test_a_transformation_is_told_from_plain_code(detector, transformation):
    seen = [detector()]
    transformation(lambda x: seen.append(detector()) or x.sum())(mx.ones(2))
    assert [*seen, detector()] == [False, True, False]
