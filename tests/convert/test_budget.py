import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import InputError, convert, load
from mlx_hadamard.convert.sensitivity import measure
from mlx_hadamard.models.loading import Checkpoint
from mlx_hadamard.progress import silent
from support.models import TOKENS, cached_logits, config_of, edited, mean_kl, stock
from support.oracle import assert_close, kl


def bits_of(folder, path):
    grids = config_of(folder)["quantization"]
    return grids.get(path, grids)["bits"]


@pytest.mark.parametrize(
    ("kind", "rotation", "bpw"),
    [
        ("llama", "online", 3.5),
        ("qwen2", "fused", 4.75),
        ("gpt2", "none", 4.1),
        ("qwen3_5_moe", "online", 5.5),
    ],
)
def test_the_files_fill_the_budget_and_never_exceed_it(source, text, tmp_path, kind, rotation, bpw):
    settings = dict(effort="fast", calibration=text, calibration_tokens=256, rotation=rotation)
    result = convert(source(kind, "bfloat16"), tmp_path / "out", bpw=bpw, **settings)
    assert bpw - 0.15 < result.bits_per_weight <= bpw and not result.notes
    theirs = stock(tmp_path / "out")
    theirs.set_dtype(mx.float32)
    assert_close(cached_logits(load(tmp_path / "out")[0]).astype(mx.float32), theirs(TOKENS), 2e-2)


def test_bits_go_where_they_matter(source, converted, tmp_path):
    def quieten(weights):
        weights["model.layers.1.mlp.down_proj.weight"] *= 0.01

    folder = edited(source("qwen2"), tmp_path / "in", quieten)
    even = converted(folder)
    parameters = sum(x.size for x in mx.load(str(folder / "model.safetensors")).values())
    mixed = converted(folder, bpw=8 * (even / "model.safetensors").stat().st_size / parameters)
    assert (
        bits_of(mixed, "model.layers.1.mlp.up_proj")
        == 2
        < bits_of(mixed, "model.layers.0.mlp.up_proj")
    )
    exact = load(folder)[0]
    assert mean_kl(exact, load(mixed)[0]) < 0.7 * mean_kl(exact, load(even)[0])


def test_sensitivity_predicts_the_kl_of_added_noise(source):
    path, windows = (
        "model.layers.0.mlp.down_proj",
        np.random.default_rng(0).integers(4, 260, (8, 128)),
    )
    found = measure(Checkpoint.open(source()).plain_model(), [path], windows, 0, silent)
    model = Checkpoint.open(source()).plain_model()
    exact, layer = model(mx.array(windows)), model.layers[0].mlp.down_proj
    layer.bias = 0.01 * mx.random.normal((8, 128, 128), key=mx.random.key(0))
    layer.__class__ = type(
        "Noisy", (type(layer),), {"__call__": lambda s, x: x @ s.weight.T + s.bias}
    )
    measured = kl(exact, model(mx.array(windows))).mean()
    assert found.outputs[path].mean() * 128 * 0.01**2 / 2 == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"bpw": 2.1}, r"smaller than --bpw \d"),
        ({"bpw": 1}, "above 2"),
        ({"bpw": float("nan")}, "above 2"),
        ({"bpw": 4, "bits": 4}, "alone"),
    ],
)
def test_a_budget_that_cannot_be_met(source, tmp_path, settings, said):
    with pytest.raises(InputError, match=said):
        convert(source(), tmp_path / "out", effort="fast", calibration_tokens=16, **settings)
