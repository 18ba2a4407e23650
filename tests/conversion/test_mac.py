"""What differs on a Mac. A stand-in describes its GPU, and the arithmetic runs where it is."""

import gc
import io
import os
import re
import runpy
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import InputError, convert, kernels, macos
from mlx_hadamard.conversion import pipeline
from mlx_hadamard.conversion.calibrate import gradients, sampling
from mlx_hadamard.conversion.calibrate.layerwise import visit_stages, windows_at_once
from mlx_hadamard.conversion.calibrate.statistics import Moments
from mlx_hadamard.conversion.notes import Notes
from mlx_hadamard.conversion.refine import selection
from mlx_hadamard.conversion.source.opening import open_source
from mlx_hadamard.kernels import device
from mlx_hadamard.kernels.gpu.sinks import attention_with_sinks
from mlx_hadamard.progress import silent
from mlx_hadamard.quant import factors, feedback
from support.oracle import assert_close, normal

GIB = 1 << 30
NO_SINKS = "[ScaledDotProductAttentionVJP] NYI: attention sinks"
NO_MEMORY = "[METAL] Command buffer execution failed: Insufficient Memory (00000008)."


@pytest.fixture
def mac(monkeypatch):
    """The GPU of a Mac with 16 GB. A test may change its figures."""
    if kernels.on_cuda():
        pytest.skip("CUDA would be asked for its own figures")
    info = mx.device_info() | {
        "memory_size": 16 * GIB,
        "max_recommended_working_set_size": 16 * GIB * 2 // 3,
        "max_buffer_length": 8 * GIB,
    }
    monkeypatch.setattr(mx, "device_info", lambda *_: info)
    return info


@pytest.fixture
def quick(text):
    return dict(effort="fast", calibration=text, calibration_tokens=64)


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def test_free_memory_is_what_is_left_of_the_working_set(mac):
    gc.collect()
    before, held = kernels.free_memory(), mx.array(np.ones(1 << 20, np.float32))
    assert before <= mac["max_recommended_working_set_size"]
    assert before - kernels.free_memory() == pytest.approx(held.nbytes, rel=0.1)


@pytest.mark.parametrize(
    ("limit", "said"),
    [
        ("max_recommended_working_set_size", "free for the GPU"),
        ("max_buffer_length", "embed_tokens takes .* allows one array"),
    ],
)
def test_what_the_gpu_cannot_hold_is_refused_at_once(mac, source, quick, tmp_path, limit, said):
    mac[limit] = 100_000
    with pytest.raises(InputError, match=said):
        convert(source(), tmp_path / "out", progress=failing(AssertionError()), **quick)


def test_the_buffer_cache_is_limited_and_restored(mac, monkeypatch):
    monkeypatch.setattr(device, "_HAS_GPU", True)
    limits = [15 * GIB]
    monkeypatch.setattr(mx, "set_cache_limit", lambda new: limits.append(new) or limits[-2])
    with monkeypatch.context() as patch:
        patch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
        patch.setattr(mx.cuda, "is_available", lambda: False)
        with kernels.recycling_buffers(128 << 20):
            assert limits[-1] < GIB
    assert limits[-1] == 15 * GIB


def test_sampling_uses_the_room_that_there_is(mac, source):
    small, per_row = replace(open_source(source(), Notes()), dtype=mx.bfloat16), 58 << 20
    small, large = (replace(small, parameters=count) for count in (600_000_000, 8_000_000_000))
    assert sampling.held_whole(small) and sampling.rows_at_once(small, per_row) >= 32
    assert not sampling.held_whole(large) and 16 < sampling.rows_at_once(large, per_row) < 64
    mac["max_recommended_working_set_size"] = 96 * GIB
    assert sampling.held_whole(large) and sampling.rows_at_once(large, per_row) == 260


def test_no_matmul_of_a_wide_layer_is_long(mac, source, monkeypatch):
    width, heights = 14336, []
    monkeypatch.setattr(kernels, "on_cpu", lambda: False)
    monkeypatch.setattr(kernels, "gram", lambda x: heights.append(len(x)) or mx.zeros((1, 1)))
    Moments().add(mx.zeros((8192, width)))
    layout = open_source(source(), Notes()).layout
    layout = replace(layout, shapes={"model.layers.0.mlp.down_proj": (4096, width)})
    products = (
        max(heights) * width**2,
        windows_at_once(layout, 512) * 512 * 4096 * width,
        feedback.rows_at_once(width) * (width // 2) ** 2,
    )
    assert sum(heights) == 8192 and 2 * max(products) < 3e11


@pytest.fixture
def evaluated(monkeypatch):
    """The operations in each graph that is given to `mx.eval`."""
    graphs, evaluate = [], mx.eval

    def watching(*trees):
        for tree in trees:
            if isinstance(tree, mx.array):
                mx.export_to_dot(text := io.StringIO(), tree)
                graphs.append(re.findall(r'label ="(\w+)"', text.getvalue()))
        evaluate(*trees)

    monkeypatch.setattr(mx, "eval", watching)
    return graphs


def test_a_conversion_wires_its_memory_and_lets_go_of_it(mac, monkeypatch):
    limits = [0]
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: limits.append(size) or limits[-2])
    with kernels.holding_memory(3 * GIB):
        assert limits[-1] == mac["max_recommended_working_set_size"]
        assert kernels.gpu_memory() == 3 * GIB
    assert limits[-1] == 0 and kernels.gpu_memory() > 10 * GIB


def test_the_gpu_never_waits_for_a_factorization(evaluated):
    factor = factors.factorize(kernels.gram(normal(512, 256)), 64)
    mx.eval(factors.divided(normal(4, 256), factor))
    on_cpu = [set(graph) for graph in evaluated if {"Cholesky", "Inverse"} & set(graph)]
    assert len(on_cpu) == 3 and not any({"Matmul", "Square"} & graph for graph in on_cpu)


@pytest.mark.parametrize("step", ["sampling", "sampling through a copy", "calibrating"])
def test_the_gpu_never_waits_for_the_disk(source, evaluated, monkeypatch, step):
    opened = open_source(source(), Notes())
    monkeypatch.setattr(sampling, "held_whole", lambda _: step == "sampling")
    evaluated.clear()
    if step == "calibrating":
        visit_stages(opened, np.arange(8)[None], lambda _: None, progress=silent)
    else:
        sampling.sampler(opened)
    reads = [graph for graph in evaluated if "Load" in graph]
    assert len(reads) > len(opened.layout.shapes)
    assert set().union(*reads) <= {"Load", "AsType"}


@pytest.mark.parametrize(("before", "after"), [(None, "1"), ("0", "0")])
def test_macos_is_asked_to_let_long_work_finish(monkeypatch, before, after):
    name = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT"
    monkeypatch.setattr(os, "environ", {name: before} if before else {})
    monkeypatch.setattr(sys, "platform", "darwin")
    runpy.run_path(macos.__file__)
    assert os.environ[name] == after


def test_that_is_asked_before_mlx_is_imported():
    stop = "sys.modules['mlx'] = None"
    code = f"import sys; {stop}\ntry: import mlx_hadamard\nfinally: print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and macos.__name__ in done.stdout.split()


@pytest.mark.parametrize("mask", [None, "causal", mx.tri(5, 7, 1, dtype=mx.bool_), normal(5, 7)])
def test_plain_attention_with_sinks_is_mlxs_own(mask):
    q, k, v, sinks = (
        normal(2, 4, 5, 64),
        normal(2, 2, 7, 64),
        normal(2, 2, 7, 64, seed=1),
        normal(4),
    )
    fused = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.1, mask=mask, sinks=sinks)
    assert_close(attention_with_sinks(q, k, v, 0.1, mask, sinks), fused)


@pytest.mark.filterwarnings("ignore:.*(quantized already|did not help|Rounded without)")
def test_sinks_get_gradients_where_metal_has_none(mac, source, quick, tmp_path, monkeypatch):
    fused = mx.fast.scaled_dot_product_attention

    def like_metal(*args, **settings):
        identity = mx.custom_function(lambda y: y)
        identity.vjp(failing(RuntimeError(NO_SINKS)))
        return identity(fused(*args, **settings))

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", like_metal)
    result = convert(source("gpt_oss"), tmp_path / "out", bpw=6, **quick | {"effort": "best"})
    assert not [note for note in result.notes if "gradient" in note]
    assert mx.fast.scaled_dot_product_attention is like_metal


@pytest.mark.filterwarnings("ignore:.*did not help")
@pytest.mark.parametrize(
    ("module", "name", "settings"),
    [(gradients, "backward_pass", {"bpw": 6}), (selection, "distill", {"effort": "best"})],
)
def test_a_missing_gradient_is_a_note_and_a_lack_of_memory_is_not(
    source, quick, tmp_path, monkeypatch, module, name, settings
):
    monkeypatch.setattr(module, name, failing(RuntimeError(NO_MEMORY)))
    with pytest.raises(RuntimeError, match="Memory ran out.*goes on from here"):
        convert(source(), tmp_path / "out", **quick | settings)
    monkeypatch.setattr(module, name, failing(RuntimeError(NO_SINKS)))
    with pytest.warns(UserWarning, match="no gradient"):
        convert(source(), tmp_path / "out", **quick | settings)


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (RuntimeError(NO_MEMORY), "Memory ran out"),
        (RuntimeError("[metal::malloc] Attempting to allocate 11274289152 bytes"), "Memory ran"),
        (RuntimeError("[malloc] Unable to allocate 1024 bytes."), "Memory ran out"),
        (RuntimeError("cudaMallocAsync(&data, size, stream) failed: out of memory"), "Memory ran"),
        (MemoryError(), "Memory ran out"),
        (RuntimeError("[METAL] Command buffer execution failed: GPU Timeout Error."), "stopped"),
        (RuntimeError("[METAL] Command buffer execution failed: Internal Error."), "doctor"),
    ],
)
def test_a_failure_of_the_device_is_one_line(cli, source, tmp_path, monkeypatch, error, said):
    monkeypatch.setattr(pipeline, "run", failing(error))
    status, _, errors = cli("convert", source(), "-o", tmp_path / "out")
    assert status == 1 and re.fullmatch(f"error: .*{said}.*goes on from here.\n", errors)


def test_any_other_error_keeps_its_traceback(cli, source, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "run", failing(RuntimeError("a mistake about memory")))
    with pytest.raises(RuntimeError, match="a mistake"):
        cli("convert", source(), "-o", tmp_path / "out")


def test_the_documented_launch_needs_no_virtual_environment(source, text, tmp_path):
    """The rank runs on this machine, with the bare PATH that ssh would give it."""
    page = (Path(__file__).parents[2] / "docs/large-models.md").read_text()
    (program,) = re.findall(r"^mlx\.launch .* -- (.*?) convert ", page, re.MULTILINE)
    launch = "mlx.launch --hosts 127.0.0.1 --backend ring --env PATH=/usr/bin:/bin"
    quick = "--no-quantize", "--calibration", text, "--calibration-tokens", "8"
    subprocess.run(
        ["sh", "-c", f'{launch} -- {program} convert "$@"', "sh", source(), "-o", "out", *quick],
        env=os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.defpath},
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        timeout=120,
    )
    assert (tmp_path / "out/config.json").exists()
