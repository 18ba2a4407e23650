import re
import warnings
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels import Heads, Rotation, dispatch, selfcheck
from mlx_hadamard.kernels.gpu import backend as gpu
from mlx_hadamard.kernels.gpu import jit, launches
from mlx_hadamard.kernels.selfcheck import wins
from support import oracle
from support.matrices import HIGH, LOW, coded
from support.oracle import assert_close, normal
from support.shims import metal_shim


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


@pytest.fixture
def sources(shimmed_metal, on_gpu, monkeypatch):
    """The text that MLX generates for each Metal kernel that is run."""
    seen, build = [], metal_shim._build
    monkeypatch.setattr(metal_shim, "_build", lambda source: seen.append(source) or build(source))
    return seen


HEADS = Heads(2, 1, 32, rope=nn.RoPE(16, base=100), frequencies=100 ** -(mx.arange(8) / 8))
TABLE, MATRIX, TURN = coded(HIGH, mixed=False), coded(LOW, 128), Rotation(mx.sign(normal(128)), 64)
CALLS = {  # by the number of tokens
    "look_up": lambda n: [kernels.look_up(TABLE, mx.arange(n), mx.float32)],
    "split_heads": lambda n: kernels.split_heads(normal(n, 1, 128), HEADS, mx.arange(n)),
    "transform": lambda n: [kernels.transform(normal(n, 128), None, TURN)],
    "linear": lambda n: [kernels.linear(normal(n, 128), MATRIX, None, TURN)],
}


@pytest.mark.parametrize("name", ["look_up", "split_heads"])
def test_the_trial_runs_the_very_pipeline_that_is_asked_for(sources, name):
    for tokens in 2, 8:  # MLX passes under 8 numbers in another address space
        sources.clear()
        CALLS[name](tokens)
        trial, asked = sources
        assert trial == asked


@pytest.mark.parametrize("name", ["split_heads", "transform", "linear"])
@pytest.mark.parametrize(("slower_by", "kept"), [(1.1, True), (2, False)])
def test_on_metal_a_step_takes_the_faster_of_the_kernel_and_mlx(
    sources, monkeypatch, name, slower_by, kept
):
    def clock(work):
        sources.clear()
        mx.eval(work())
        return (
            slower_by if any("unpack" not in x.split("[[kernel]]")[1][:60] for x in sources) else 1
        )

    stand_ins = dict(wins=wins, _microseconds=clock, _ROUNDS=1, timings=[])
    for key, value in stand_ins.items():
        monkeypatch.setattr(selfcheck, key, value)
    with kernels.reference_only():
        mx.eval(wanted := CALLS[name](1))
    CALLS[name](1)
    sources.clear()
    for found, expected in zip(CALLS[name](1), wanted, strict=True):
        assert_close(found, oracle.wide(expected))
    ran = {re.search(r"custom_kernel_+([a-z_]+)_[0-9a-f]{8}", x)[1] for x in sources}
    ours = {"transform", "trellis_matvec"} if name == "linear" else {name}
    assert ran == (ours if kept else {"trellis_unpack"} if name == "linear" else set())
    assert {timing.kept for timing in selfcheck.timings} == {kept} and not selfcheck.failures
    timed = len(selfcheck.timings)
    CALLS[name](9)  # more than a step
    assert len(selfcheck.timings) == timed
