import ctypes

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels import Activation, tracing
from support import oracle
from support.oracle import assert_close, normal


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


@pytest.mark.parametrize("gated", [False, True])
def test_an_activation_first_met_inside_a_transformation_keeps_no_shape(gated):
    """As when LoRA trains only the last layers. Six axes make it the process's first call."""
    before, axes = Activation("gelu_tanh", gated), (1, 1, 1)
    first, later = normal(*axes, 2, 1, 64), normal(*axes, 1, 2, 64)
    mx.grad(lambda y: y * kernels.transform(first, before).sum())(mx.array(1.0))
    assert_close(kernels.reference.transform(later, before), oracle.transform(later, before))
    assert nn.gelu_approx(later[..., :32]).shape == (*axes, 1, 2, 32)
