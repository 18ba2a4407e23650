import gc
import os
import shutil
from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlx_hadamard import InputError, convert, kernels, load
from mlx_hadamard.conversion.calibrate import sampling
from mlx_hadamard.conversion.forecast import resources
from mlx_hadamard.conversion.notes import Notes
from mlx_hadamard.conversion.source.opening import open_source
from mlx_hadamard.kernels import device
from mlx_hadamard.quant import feedback
from mlx_hadamard.rotate import rows
from support.models import mean_kl


def peak_of_converting(folder, output, **settings):
    gc.collect()  # or what an earlier test left would count as the base
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    convert(folder, output, **settings)
    return mx.get_peak_memory() - before


@pytest.mark.skipif(kernels.on_cuda(), reason="CUDA frees a buffer some time after its last use")
@pytest.mark.parametrize("rotation", ["online", "fused"])
def test_peak_memory_does_not_follow_the_depth(source, text, tmp_path, rotation):
    settings = dict(rotation=rotation, calibration=text, calibration_tokens=64)
    shallow, deep = (
        peak_of_converting(
            source(num_hidden_layers=depth, intermediate_size=512),
            tmp_path / str(depth),
            **settings,
        )
        for depth in (2, 8)
    )
    assert deep < 1.1 * shallow


@pytest.fixture
def estimated(monkeypatch):
    """The bytes of each step, as the latest conversion has estimated them."""
    steps, estimate = {}, resources.memory_by_step

    def noting(job):
        steps.clear()
        steps.update(estimate(job))
        return steps

    monkeypatch.setattr(resources, "memory_by_step", noting)
    return steps


@pytest.mark.skipif(not kernels.on_cpu(), reason="a GPU takes slices larger than these models")
@pytest.mark.parametrize(
    ("kind", "sizes", "weights", "most"),
    [
        ("llama", dict(vocab_size=1 << 14, hidden_size=256), 1 << 22, 3.5),
        ("mixtral", dict(num_local_experts=32, intermediate_size=256), 3 << 20, 4),
    ],
    ids=["embedding", "experts"],
)
@pytest.mark.filterwarnings("ignore:Rounded without data")
def test_large_tensors_are_never_widened_whole_and_the_estimate_holds(
    source, text, tmp_path, monkeypatch, estimated, kind, sizes, weights, most
):
    for module, name in (feedback, "_SLICE"), (rows, "_VALUES_AT_ONCE"):
        monkeypatch.setattr(module, name, 1 << 15)
    folder = source(kind, "bfloat16", num_hidden_layers=1, **sizes)
    peak = peak_of_converting(folder, tmp_path / "out", calibration=text, calibration_tokens=8)
    del estimated["reading"]  # the tests leave that step out
    assert peak < most * weights
    assert 0.6 < peak / max(estimated.values()) < 1  # the estimate also counts freed buffers


@pytest.mark.parametrize("effort", ["default", "best"])
def test_the_disk_that_is_asked_for_is_what_the_work_takes(
    source, text, tmp_path, monkeypatch, effort
):
    asked, sizes, estimate, sync = [], [], resources.disk_needed, os.fsync

    def asking(job):
        asked.append(estimate(job))
        return asked[0]

    def weighing(descriptor):  # each file is synced when it is whole, before it replaces another
        sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()))
        sync(descriptor)

    folder = source("llama", "bfloat16", intermediate_size=512)
    monkeypatch.setattr(resources, "disk_needed", asking)
    monkeypatch.setattr(os, "fsync", weighing)
    convert(folder, tmp_path / "out", effort=effort, calibration=text, calibration_tokens=16)
    assert max(sizes) == pytest.approx(asked[0], rel=0.15)


def test_a_large_source_is_sampled_through_a_small_copy(source, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "held_whole", lambda _: False)
    copy, exact = (
        sampling.sampler(open_source(source("mixtral"), Notes())),
        load(source("mixtral"))[0],
    )
    assert (
        copy.layers[1].block_sparse_moe.switch_mlp.up_proj.bits == 4
        and 0 < mean_kl(exact, copy) < 0.1
    )
    assert (
        convert(source(), tmp_path / "out", effort="fast", calibration_tokens=16, bpw=9).kl < 0.01
    )


def nothing_ran(*_):
    raise AssertionError("work began")


@pytest.mark.parametrize(
    ("module", "name", "value", "said"),
    [
        (resources, "free_memory", lambda: 10**6, "GB of memory"),
        (sampling, "free_memory", lambda: 10**4, "--calibration FILE"),
        (shutil, "disk_usage", lambda _: SimpleNamespace(free=10**4), "GB of disk"),
    ],
)
def test_too_little_room_is_refused_before_any_work(
    source, tmp_path, monkeypatch, module, name, value, said
):
    monkeypatch.setattr(module, name, value)
    with pytest.raises(InputError, match=said):
        convert(source(), tmp_path / "out", progress=nothing_ran)
    assert not list(tmp_path.iterdir())


def test_a_memory_limit_plans_and_refuses_as_a_smaller_machine_would(source, tmp_path, cli):
    folder, free = source(num_hidden_layers=8), kernels.free_memory()
    held = mx.get_active_memory()
    status, _, said = cli("convert", folder, "-o", tmp_path / "out", "--memory-limit", held + 10**6)
    assert status and "higher --memory-limit" in said and not list(tmp_path.iterdir())
    roomy, tight = (
        convert(folder, tmp_path / "out", dry_run=True, memory_limit=x) for x in (None, "50MB")
    )
    assert tight.convert_memory_bytes < roomy.convert_memory_bytes
    assert kernels.free_memory() > free / 2
    with pytest.raises(InputError, match="--memory-limit must be like"):
        convert(folder, tmp_path / "out", memory_limit="plenty")


def test_a_gpu_that_shares_the_hosts_memory_can_have_its_page_cache(monkeypatch):
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    info = {"total_memory": host, "free_memory": 5}
    monkeypatch.setattr(mx, "device_info", lambda: info)
    monkeypatch.setattr(mx, "get_cache_memory", lambda: 0)
    monkeypatch.setattr(device, "on_cuda", lambda: True)
    monkeypatch.setattr(device, "_host_room", lambda: 700)
    assert kernels.free_memory() == 700
    info["total_memory"] += 1 << 30
    assert kernels.free_memory() == 5


def test_best_is_refused_where_only_the_default_fits(
    source, text, tmp_path, monkeypatch, estimated
):
    settings = dict(calibration=text, calibration_tokens=1024)
    monkeypatch.setattr(resources, "free_memory", lambda: estimated["decoder layers"])
    with pytest.raises(InputError, match=r"--effort best needs.*Use --effort default"):
        convert(source(), tmp_path / "out", effort="best", progress=nothing_ran, **settings)
    assert convert(source(), tmp_path / "out", **settings).kl < 0.05


@pytest.mark.parametrize(
    ("settings", "advice", "following_it"),
    [
        (dict(bpw=5), "--bits instead of --bpw", dict(bits=5)),
        (dict(mode="trellis"), "--effort fast", dict(mode="trellis", effort="fast")),
        (dict(mode="trellis", bpw=5), "--effort fast", dict(mode="trellis", bpw=5, effort="fast")),
    ],
)
def test_gradients_that_do_not_fit_are_refused_with_advice_that_helps(
    source, text, tmp_path, monkeypatch, estimated, settings, advice, following_it
):
    folder = source(num_hidden_layers=8)
    common = dict(calibration=text, calibration_tokens=128, progress=nothing_ran)
    monkeypatch.setattr(resources, "free_memory", lambda: estimated["measuring"] - 1)
    with pytest.raises(InputError, match=f"are free.*Give {advice}, or use a larger machine"):
        convert(folder, tmp_path / "out", **common, **settings)
    free = estimated["measuring"] - 1
    monkeypatch.setattr(resources, "free_memory", lambda: free)
    with pytest.raises(AssertionError, match="work began"):
        convert(folder, tmp_path / "out", **common, **following_it)
