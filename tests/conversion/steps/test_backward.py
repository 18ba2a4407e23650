import gc

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.conversion.calibrate import backward
from mlx_hadamard.conversion.calibrate.backward import backward_pass
from mlx_hadamard.conversion.calibrate.taps import Taps
from mlx_hadamard.conversion.journal import Journal
from mlx_hadamard.conversion.notes import Notes
from mlx_hadamard.conversion.source.opening import open_source
from mlx_hadamard.ranks import ONE_RANK
from support import seeded
from support.oracle import kl, wide

WINDOWS = np.random.default_rng(0).integers(4, 260, (8, 128))


def taps_for(opened, windows, keep):
    uniform = np.random.default_rng(0).random(windows.shape, np.float32)
    return Taps(opened.layout, uniform, lambda _: True, keep)


def layer_by_layer(opened, windows, folder, keep=None):
    found = {}
    taps = taps_for(opened, windows, keep or found.__setitem__)
    backward_pass(opened, windows, taps, Journal(folder, "job", ONE_RANK), lambda *_: None)
    assert [path.name for path in folder.iterdir()] == ["job"]
    return found


def all_at_once(opened, windows, step):
    """Through mlx-lm's own layers and loops."""
    model, taps = (
        opened.checkpoint.plain_model().train(),
        taps_for(opened, windows, (found := {}).__setitem__),
    )
    with taps.watching(dict(model.named_modules())):
        for at in range(0, len(windows), step):
            logits = model(tokens := mx.array(windows[at : at + step]))
            start = mx.concatenate([taps.at_logits(x[None], at + n) for n, x in enumerate(logits)])
            own = range(at, at + step)
            taps.gradients(lambda _, x=tokens, dy=start: (model(x) * dy).sum(), [], own)
    for stage in opened.layout.stages:
        taps.finish(stage)
    return found


@pytest.mark.parametrize("kind", seeded.FAMILIES)
def test_gradients_a_layer_at_a_time_are_the_whole_models(source, tmp_path, monkeypatch, kind):
    opened, windows = open_source(source(kind), Notes(silent=True)), WINDOWS[:4, :9]
    monkeypatch.setattr(backward, "windows_differentiated_at_once", lambda *_: 2)
    found = layer_by_layer(opened, windows, tmp_path / "work")
    for stage, exact in all_at_once(opened, windows, 2).items():
        assert exact.outputs and found[stage].tokens == 36
        for part in vars(exact).keys() - {"tokens"}:
            own, expected = getattr(found[stage], part), getattr(exact, part)
            assert own.keys() == expected.keys()
            for path, values in expected.items():
                largest, stored = wide(values).max(), 2**-7 if part == "products" else 0
                difference = np.abs(wide(own[path]) - wide(values)) - stored * np.abs(wide(values))
                assert difference.max() < 2e-3 * largest, (part, path)


def test_sensitivity_predicts_the_kl_of_added_noise(source, tmp_path):
    found = layer_by_layer(open_source(source(), Notes()), WINDOWS, tmp_path / "work")
    model = Checkpoint.open(source()).plain_model()
    exact, layer = model(mx.array(WINDOWS)), model.layers[0].mlp.down_proj
    layer.bias = 0.01 * mx.random.normal((8, 128, 128), key=mx.random.key(0))
    layer.__class__ = type(
        "Noisy", (type(layer),), {"__call__": lambda s, x: x @ s.weight.T + s.bias}
    )
    measured = kl(exact, model(mx.array(WINDOWS))).mean()
    predicted = (
        found["model.layers.0"].outputs["model.layers.0.mlp.down_proj"].mean() * 128 * 0.01**2 / 2
    )
    assert predicted == pytest.approx(measured, rel=0.15)


@pytest.mark.skipif(kernels.on_cuda(), reason="CUDA frees a buffer some time after its last use")
def test_peak_memory_does_not_follow_the_depth(source, tmp_path):
    def peak(depth):
        opened = open_source(source(num_hidden_layers=depth, intermediate_size=512), Notes())
        gc.collect()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        layer_by_layer(opened, WINDOWS[:2, :32], tmp_path / str(depth), lambda *_: None)
        return mx.get_peak_memory() - before

    assert peak(8) < 1.1 * peak(2)
