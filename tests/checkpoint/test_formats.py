import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import InputError, kernels, load
from mlx_hadamard.model_file.model import FORMAT_VERSION
from support.models import TOKENS, cached_logits, edited, stock
from support.oracle import assert_close
from support.shims import mended

FIXTURES = Path(__file__).parents[1] / "fixtures"
DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_every_released_format_gives_its_recorded_logits(version, monkeypatch):
    folder = FIXTURES / f"format-{version}"
    wanted = np.array(json.loads((folder / "last_logits.json").read_text()))
    model, tokenizer = load(folder)
    assert_close(cached_logits(model)[:, -1].astype(mx.float32), wanted, 1e-4)
    if kernels.on_cuda():  # the checkpoint's own code multiplies by hot rows of one group
        monkeypatch.setattr(mx, "quantized_matmul", mended.quantized_matmul)
    assert_close(stock(folder)(TOKENS)[:, -1], wanted, 1e-4)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}]) == [2, 68, 1]


def first_module(config):
    return config["hadamard"]["modules"][0]


@pytest.mark.parametrize(
    ("weights", "config", "said"),
    [
        (None, lambda c: c["hadamard"].update(format_version=99), "format version 99"),
        (None, lambda c: first_module(c).update(block=256), "q_proj: block 256"),
        (None, lambda c: first_module(c).update(block=48), "q_proj: block 48"),
        (None, lambda c: first_module(c).update(path="model.nothing"), "model.nothing"),
        (None, lambda c: c["quantization"].update(mode="e3m0"), "no codec 'e3m0'"),
        (None, lambda c: c["quantization"].update({DOWN: {"mode": "e3m0"}}), "no codec 'e3m0'"),
        (None, lambda c: c.pop("hadamard"), "hadamard"),
        (lambda w: w.pop(f"{DOWN}.signs"), None, f"{DOWN}.signs"),
        (lambda w: w.pop(f"{DOWN}.weight"), None, f"{DOWN}.weight"),
        (lambda w: w.pop(f"{DOWN}.biases"), None, DOWN),
        (lambda w: w.pop(f"{DOWN}.scales"), None, DOWN),
        (
            lambda w: w.update({f"{DOWN}.signs": mx.full((192,), 0.5)}),
            None,
            r"signs must hold only -1 and \+1",
        ),
        (lambda w: w.update({f"{DOWN}.signs": mx.ones(64)}), None, f"{DOWN}.signs"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(
    source, converted, tmp_path, weights, config, said
):
    with pytest.raises(InputError, match=said):
        load(edited(converted(source()), tmp_path / "damaged", weights, config))


def test_code_in_a_checkpoint_runs_only_when_trusted(source, converted, tmp_path):
    code = "from mlx_lm.models.llama import Model, ModelArgs\nopen(__file__ + '.ran', 'w').close()"
    rotated = edited(converted(source()), tmp_path / "rotated")
    custom = edited(
        source(), tmp_path / "custom", config=lambda c: c.update(model_file="hadamard_model.py")
    )
    for folder in rotated, custom:
        (folder / "hadamard_model.py").write_text(code)
    load(rotated)
    with pytest.raises(InputError, match="trust"):
        load(custom)
    assert not list(tmp_path.glob("*/*.ran"))
    load(custom, trust_remote_code=True)
    assert list(tmp_path.glob("custom/*.ran"))
