"""The shim checks every kernel that it builds. These show that the check can fail."""

import os

import mlx.core as mx
import pytest

from support.shims import address_spaces, metal_shim

FIRST = "float first(const device float* p) { return p[0]; }\n"


@pytest.fixture
def run(shimmed_metal):
    if address_spaces.clang() is None:
        assert not os.environ.get("REQUIRE_CLANG"), "no clang that reads C++ for OpenCL was found"
        pytest.skip("needs clang 14 or later, or `pip install ziglang`")

    def launch(body, size=64):
        kernel = metal_shim.metal_kernel("trial", ["x"], ["y"], body, FIRST)
        return kernel(
            [mx.full(size, 3.0)],
            template=[("T", mx.float32)],
            grid=(32, 1, 1),
            threadgroup=(32, 1, 1),
            output_shapes=[(1,)],
            output_dtypes=[mx.float32],
        )[0].item()

    return launch


def test_a_sound_kernel_passes(run):
    assert run("y[0] = first(x);") == 3


@pytest.mark.parametrize(
    ("body", "size", "said"),
    [
        ("float own[1] = {x[0]}; y[0] = first(own);", 64, "no matching"),
        ("threadgroup float shared[1]; y[0] = first(shared);", 64, "no matching"),
        ("y[0] = first(x);", 2, "no matching"),  # MLX passes a small array as `constant`
        ("double wide = x[0]; y[0] = wide;", 64, "double"),
        ("float half = x[0]; y[0] = half;", 64, "<stdin>.* error"),
    ],
)
def test_what_only_apples_compiler_would_reject(run, body, size, said):
    with pytest.raises(AssertionError, match=said):
        run(body, size)
