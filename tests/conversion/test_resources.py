import gc
import shutil
from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlx_hadamard import InputError, convert, load
from mlx_hadamard.conversion import resources
from mlx_hadamard.conversion.calibrate import sampling
from mlx_hadamard.conversion.notes import Notes
from mlx_hadamard.conversion.source.opening import open_source
from support.models import edited, mean_kl


@pytest.mark.parametrize("rotation", ["online", "fused"])
def test_peak_memory_does_not_follow_the_depth(source, text, tmp_path, rotation):
    peaks = []
    for depth in 2, 16:
        folder = source(num_hidden_layers=depth, intermediate_size=512)
        gc.collect()  # or what an earlier test left would count as the base
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        convert(
            folder,
            tmp_path / str(depth),
            rotation=rotation,
            calibration=text,
            calibration_tokens=64,
        )
        peaks.append(mx.get_peak_memory() - before)
    assert peaks[1] < 1.2 * peaks[0]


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


def test_a_model_that_overflows_float16_gets_a_warning(source, text, tmp_path):
    def amplify(weights):
        weights["model.layers.0.mlp.up_proj.weight"] *= 3e4

    folder = edited(source(), tmp_path / "in", amplify)
    with pytest.warns(UserWarning, match=r"overflow float16.*layers\.0\.mlp\.down_proj"):
        convert(
            folder,
            tmp_path / "out",
            dtype="float16",
            effort="fast",
            calibration=text,
            calibration_tokens=64,
        )


def test_best_is_refused_where_only_the_default_fits(source, text, tmp_path, monkeypatch):
    settings, steps = dict(calibration=text, calibration_tokens=1024), {}
    estimate = resources.memory_by_step
    monkeypatch.setattr(
        resources, "memory_by_step", lambda job: steps.update(estimate(job)) or steps
    )
    monkeypatch.setattr(resources, "free_memory", lambda: steps["decoder layers"])
    with pytest.raises(InputError, match=r"--effort best needs.*Use --effort default"):
        convert(source(), tmp_path / "out", effort="best", progress=nothing_ran, **settings)
    steps.clear()
    assert convert(source(), tmp_path / "out", **settings).kl < 0.05
