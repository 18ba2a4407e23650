"""The model card's claims are checked by doing what it says."""

import re
import shlex
import shutil
import sys

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import main as stock_generate

from mlx_hadamard import convert
from mlx_hadamard.conversion import pipeline
from support.models import stock
from support.oracle import kl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def card_of(folder):
    return (folder / "README.md").read_text()


def commands(folder):
    blocks = re.findall(r"```sh\n(.*?)```", card_of(folder), re.DOTALL)
    return {words[0]: words for words in map(shlex.split, "".join(blocks).splitlines())}


@pytest.mark.parametrize("rotation", ["fused", "online"])
def test_the_commands_work_when_pasted(cli, source, converted, monkeypatch, capsys, rotation):
    folder = converted(source(), quantize=False, rotation=rotation)
    monkeypatch.chdir(folder)
    found = commands(folder)
    assert f"mlx-lm=={mlx_lm.__version__}" in found["pip"]
    assert ("--trust-remote-code" in found["mlx_lm.generate"]) == (rotation == "online")
    monkeypatch.setattr(sys, "argv", [*found["mlx_lm.generate"], "-m", "2"])
    stock_generate()
    assert "Generation: " in capsys.readouterr().out
    assert cli(*found["mlx-hadamard"][1:], "-m", "2")[0] == 0
    assert ("LM Studio, MLX Swift | No" in card_of(folder)) == (rotation == "online")


def test_mlx_lm_is_not_offered_a_wrapper_that_it_lacks(wrapper, converted):
    folder = converted(wrapper("idefics3"), quantize=False, rotation="fused")
    with pytest.raises(ValueError, match="not supported"):
        stock(folder)
    assert commands(folder).keys() == {"pip", "mlx_vlm.generate", "mlx-hadamard"}
    assert re.search(r"mlx-lm \S+ \| No", card_of(folder))
    assert "pipeline_tag: image-text-to-text" in card_of(folder)


@pytest.mark.parametrize(("settings", "bits"), [(dict(bits=3), 3), (dict(bpw=5.2), 5)])
def test_stock_rounding_is_what_mlx_lm_converts_to(
    source, text, tmp_path, monkeypatch, settings, bits
):
    def verify(job, folder, text):
        held_out.append(mx.array(text.windows[:, :-1]))
        return real(job, folder, text)

    held_out, real = [], pipeline.verify
    monkeypatch.setattr(pipeline, "verify", verify)
    cached = tmp_path / "models--them--tiny/snapshots" / ("12ab" * 10)
    shutil.copytree(source(rope_parameters=None, rope_theta=500.0), cached)
    quick = dict(effort="fast", calibration=text, calibration_tokens=256)
    convert(cached, tmp_path / "ours", **quick | settings)
    mlx_lm.convert(str(cached), tmp_path / "theirs", quantize=True, q_bits=bits)
    wanted = kl(stock(cached)(held_out[0]), stock(tmp_path / "theirs")(held_out[0])).mean()
    card = card_of(tmp_path / "ours")
    stated = re.search(rf"Stock rounding.*{bits}-bit.*? \| \S+ \| (\S+) ", card)[1]
    assert float(stated) == pytest.approx(float(wanted), rel=0.02, abs=1e-4)
    assert f"revision | {cached.name}" in card
