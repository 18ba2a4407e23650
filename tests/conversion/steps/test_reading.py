import json
import math
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import convert
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.conversion.notes import Notes
from mlx_hadamard.conversion.source import reading
from mlx_hadamard.conversion.source.opening import open_source
from support import oracle
from support.models import config_of, edited
from test_real_model import MODEL, REVISION

pytestmark = pytest.mark.usefixtures("reading_checked")
QUICK = dict(effort="fast", calibration_tokens=32)


@pytest.mark.parametrize("opening", [[], [2, 50, 3]])
def test_the_score_matches_a_computation_by_hand_within_the_context(source, opening):
    checkpoint = Checkpoint.open(source("gpt2"))
    tokens = np.array([*opening, *checkpoint.tokenizer().encode(reading.TEXT)][:256])
    log_p = oracle.log_softmax(checkpoint.plain_model()(mx.array(tokens[None, :-1]))[0])
    losses = -log_p[np.arange(255), tokens[1:]][max(len(opening) - 1, 0) :]
    found = reading.bits_per_byte(open_source(source("gpt2"), Notes()), opening)
    assert found == pytest.approx(losses.mean() / math.log(2), rel=1e-3)  # a token is a byte


def test_noise_is_reported_before_the_work_in_the_summary_and_on_the_card(cli, source, tmp_path):
    status, output, errors = cli(
        "convert", source(), "-o", tmp_path / "a", "--calibration-tokens", 8
    )
    assert status == 0 and errors.index("looks misread") < errors.index("Sampling")
    assert "looks misread" in output and "looks misread" in (tmp_path / "a/README.md").read_text()


def test_a_model_that_predicts_only_inside_a_conversation_passes(source, tmp_path, monkeypatch):
    openings = []
    monkeypatch.setattr(
        reading,
        "bits_per_byte",
        lambda _, tokens: openings.append(tokens) or (0.7 if tokens else 3),
    )
    assert convert(source(), tmp_path / "out", **QUICK).notes == ()
    assert [tokens[-1:] for tokens in openings] == [[], [3]]  # the token that opens an answer


def test_tokens_beyond_the_embedding_are_not_looked_up(source, tmp_path):
    folder = edited(source(), tmp_path / "in")
    settings = json.loads((folder / "tokenizer.json").read_text())
    settings["model"]["vocab"]["e"] = 900
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    assert reading.bits_per_byte(open_source(folder, Notes()), []) == math.inf


def test_a_real_model_passes_until_its_rope_is_misread(tmp_path):
    real = open_source(MODEL, Notes(), revision=REVISION)
    for path in real.checkpoint.folder.iterdir():
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "config.json").unlink()
    config = config_of(real.checkpoint.folder) | {"rope_theta": 20.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    misread = replace(real, checkpoint=Checkpoint.open(tmp_path))
    sound, wrong = (reading.bits_per_byte(each, []) for each in (real, misread))
    assert sound < 0.8 < reading.MOST_BITS_PER_BYTE < wrong
