import mlx.core as mx
import pytest

from mlx_hadamard import InputError, convert
from mlx_hadamard.conversion.solve import stages
from support.models import TOKENS, edited, stock

QUICK = dict(effort="fast", calibration_tokens=128)


def amplified(folder, target, name, gain):
    def amplify(weights):
        weights[f"model.layers.{name}.weight"][7] *= gain
        weights[f"model.layers.{name[0]}.mlp.up_proj.weight"] *= 8
        assert max(mx.abs(x).max() for x in weights.values()) < 65504

    return edited(folder, target, amplify)


@pytest.mark.parametrize("early", [True, False], ids=["before the work", "once written"])
@pytest.mark.parametrize(
    ("kind", "name", "rotation"),
    [
        ("qwen3", "0.mlp.down_proj", "online"),  # the stream
        ("qwen3", "1.mlp.down_proj", "none"),  # which only the last norm reads
        ("qwen3", "0.self_attn.q_proj", "online"),  # an output that a norm takes in
        ("gemma3_text", "0.mlp.down_proj", "fused"),  # the same
    ],
)
def test_activations_that_overflow_are_refused(
    source, text, tmp_path, monkeypatch, kind, name, rotation, early
):
    folder, stages_run = amplified(source(kind), tmp_path / "in", name, 1e5), set()
    if not early:
        monkeypatch.setattr(stages, "check_source", lambda *_: None)
    settings = dict(calibration=text, rotation=rotation, dtype="float16", **QUICK)
    with pytest.raises(InputError, match=f"layers.{name} overflow float16. Use --dtype bfloat16"):
        convert(folder, tmp_path / "out", progress=lambda x, *_: stages_run.add(x), **settings)
    assert ("Solving blocks" not in stages_run) == early and not (tmp_path / "out").exists()


def test_large_activations_that_fit_convert(source, text, tmp_path):
    folder = amplified(source("qwen3"), tmp_path / "in", "0.mlp.down_proj", 1e3)
    convert(folder, tmp_path / "out", calibration=text, dtype="float16", **QUICK)
    assert mx.isfinite(stock(tmp_path / "out")(TOKENS)).all()
