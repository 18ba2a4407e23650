import importlib.util
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import InputError, kernels, load
from mlx_hadamard.kernels import mpsgraph, selfcheck
from mlx_hadamard.kernels.cpu.buffers import address
from support.models import TOKENS, cached_logits
from support.oracle import FUNCTIONS, assert_close, normal, wide
from support.shims import fake_mpsgraph as fake


@pytest.fixture(params=["numpy", "apple"])
def graphs(request, monkeypatch):
    if request.param == "apple" and not importlib.util.find_spec("MetalPerformanceShadersGraph"):
        pytest.skip("needs a Mac with PyObjC")
    if request.param == "numpy":
        if mx.cuda.is_available():
            pytest.skip("the stand-in reads the host's memory")
        for name in "objc", "Metal", "MetalPerformanceShadersGraph":
            monkeypatch.setitem(sys.modules, name, fake)
        monkeypatch.setattr(mpsgraph, "_on_mac", lambda: True)
    monkeypatch.setattr(selfcheck, "_verdicts", {})
    monkeypatch.setattr(selfcheck, "failures", [])
    mpsgraph.runner.cache_clear()
    fake.compiled.clear()
    fake.wrapped.clear()
    yield
    mpsgraph.runner.cache_clear()


numpy_only = pytest.mark.parametrize("graphs", ["numpy"], indirect=True)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_the_graph_computes_tanh_gelu(graphs, dtype):
    whole = (5 * normal(9, 3001)).astype(dtype)
    for x in whole, whole[3:], whole[:, ::2], whole[0, :5], mx.array([-6e4, -30, 30, 6e4], dtype):
        assert_close(mpsgraph.unchecked_gelu(x), FUNCTIONS["gelu_tanh"](wide(x)))


def test_a_long_array_runs_in_pieces(graphs, monkeypatch):
    monkeypatch.setattr(mpsgraph, "_MOST_BYTES", 2 * mmap.PAGESIZE)
    x = normal(50001)[7:]
    assert_close(mpsgraph.unchecked_gelu(x), FUNCTIONS["gelu_tanh"](wide(x)))


@numpy_only
def test_a_view_beyond_4_gib_is_read_in_place(graphs):
    if min(kernels.largest_buffer() or 5e9, kernels.free_memory()) < 5e9:
        pytest.skip("this machine has no room for one array of 4.3 GB")
    whole = mx.contiguous(mx.zeros((4100, 1 << 18)))
    mx.eval(whole)
    np.asarray(whole)[4098] = wanted = np.linspace(-4, 4, 1 << 18)
    view = whole[4098:4099]
    assert_close(mpsgraph.unchecked_gelu(view)[0], FUNCTIONS["gelu_tanh"](wanted))
    start, size = fake.wrapped[0]
    assert address(view) - address(whole) > 2**32
    assert start <= address(view) < start + mmap.PAGESIZE and size < 2 * view.nbytes
    del whole, view
    mx.clear_cache()


@numpy_only
def test_threads_compile_each_length_once_and_the_cache_is_bounded(graphs, monkeypatch):
    x = normal(30000)
    mx.eval(x)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: np.array(mpsgraph.unchecked_gelu(x)), range(16)))
    assert len(fake.compiled) == 1 and all(np.array_equal(y, results[0]) for y in results)
    monkeypatch.setattr(mpsgraph, "_MOST_EXECUTABLES", 3)
    for length in 9000, 18000, 40000:
        mpsgraph.unchecked_gelu(x[:length] if length < 30000 else normal(length))
    mpsgraph.unchecked_gelu(x)
    assert len(fake.compiled) == 5 and len(mpsgraph.runner()._executables) == 3


@numpy_only
def test_a_wrong_graph_falls_back_to_mlx(graphs, monkeypatch):
    monkeypatch.setattr(fake.MPSGraph, "tanhWithTensor_name_", lambda self, x, name: x)
    x = normal(100)
    with pytest.warns(UserWarning, match="MPSGraph GELU"):
        assert_close(mpsgraph.gelu(x), FUNCTIONS["gelu_tanh"](wide(x)))


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "gemma4_text"])
def test_a_model_gives_the_same_logits_with_either_gelu(graphs, source, converted, kind):
    folder = converted(source(kind))
    found = cached_logits(load(folder, gelu="mpsgraph")[0])
    assert_close(found, load(folder)[0](TOKENS), 1e-4)
    assert mpsgraph.runner()._executables and not selfcheck.failures


def test_a_model_without_tanh_gelu_is_refused(graphs, source):
    with pytest.raises(InputError, match="tanh GELU"):
        load(source("gpt_neox"), gelu="mpsgraph")


@pytest.mark.skipif(sys.platform == "darwin", reason="this is a Mac")
def test_off_a_mac_it_is_a_clear_error(cli, source):
    status, _, errors = cli("generate", source("gpt2"), "--prompt", "a", "--gelu", "mpsgraph")
    assert status == 1 and "needs a Mac" in errors
