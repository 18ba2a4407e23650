import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import convert, kernels, load
from mlx_hadamard.conversion.refine import distill, selection
from support.models import PROSE, cached_logits, mean_kl, stock, weights_of
from support.oracle import assert_close

SETTINGS = dict(bits=3, calibration_tokens=1024)
RANDOM = mx.array(np.random.default_rng(0).integers(4, 260, (4, 250)))


def error(folder, original, tokens=None):
    model, tokenizer = load(folder)
    tokens = mx.array([tokenizer.encode(PROSE)]) if tokens is None else tokens
    return mean_kl(load(original)[0], model, tokens)


@pytest.mark.parametrize(
    ("kind", "rotation", "sampled"),
    # The tiny Gemma mostly repeats its last token, and what such a text teaches is chance.
    [("llama", "online", True), ("gpt_neox", "fused", True), ("gemma2", "none", False)],
)
@pytest.mark.filterwarnings("ignore:.*did not help")
def test_best_is_closer_than_default_on_unseen_tokens_at_one_size(
    source, converted, kind, rotation, sampled
):
    original, unseen = source(kind, "bfloat16"), RANDOM if sampled else None
    settings = SETTINGS | {"rotation": rotation} | ({"calibration": None} if sampled else {})
    default, best = (converted(original, effort=x, **settings) for x in ("default", "best"))
    assert error(best, original, unseen) < 0.9 * error(default, original, unseen)
    assert len({(x / "model.safetensors").stat().st_size for x in (default, best)}) == 1
    theirs = stock(best)
    theirs.set_dtype(mx.float32)
    rounding = 2e-2 if kernels.on_cpu() else 6e-2  # a GPU computes in bfloat16
    assert_close(cached_logits(load(best)[0], RANDOM[:1, :14]), theirs(RANDOM[:1, :14]), rounding)


def test_calibrated_on_a_users_text_best_is_closer_on_other_prose(source, converted):
    default, best = (converted(source(), effort=x, **SETTINGS) for x in ("default", "best"))
    assert error(best, source()) < 0.9 * error(default, source())


def test_refitting_alone_helps(source, converted, text, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "distill", lambda *_, **__: [])
    with pytest.warns(UserWarning, match="Distillation did not help"):
        convert(source(), tmp_path / "out", effort="best", calibration=text, **SETTINGS)
    default = converted(source(), effort="default", **SETTINGS)
    assert error(tmp_path / "out", source()) < 0.9 * error(default, source())


def test_a_portable_output_is_refitted_by_default_if_the_text_suffices(source, converted):
    settings = dict(effort="default", rotation="fused", bits=3)
    enough, short = (converted(source(), calibration_tokens=n, **settings) for n in (3072, 3071))
    assert error(enough, source()) < 0.9 * error(short, source())


@pytest.mark.filterwarnings("ignore:.*did not help")
def test_steps_that_harm_leave_the_default_model(source, converted, text, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "refit", lambda *_: {"model.norm.weight": mx.zeros(128)})
    monkeypatch.setattr(distill, "_REACH", 1e30)
    result = convert(source(), tmp_path / "out", effort="best", calibration=text, **SETTINGS)
    default = converted(source(), effort="default", **SETTINGS)
    assert len(result.notes) == 2
    assert len({(x / "model.safetensors").read_bytes() for x in (default, tmp_path / "out")}) == 1


@pytest.mark.parametrize("stage", ["Refitting blocks", "Distilling"])
def test_an_interrupted_run_goes_on_to_the_same_weights(
    source, converted, text, tmp_path, monkeypatch, stage
):
    settings, steps = dict(effort="best", calibration=text, **SETTINGS), []
    monkeypatch.setattr(distill, "_SAVE_EVERY_SECONDS", 0)

    def interrupt(name, done, _total):
        if (name, done) == (stage, 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source(), tmp_path / "out", progress=interrupt, **settings)
    convert(source(), tmp_path / "out", progress=lambda *step: steps.append(step[:2]), **settings)
    assert (("Distilling", 0) in steps) == (stage != "Distilling")
    uninterrupted = converted(source(), effort="best", **SETTINGS)
    found, wanted = weights_of(tmp_path / "out"), weights_of(uninterrupted)
    slack = 0 if kernels.on_cpu() else 1e-6  # a GPU sums a table's gradient in no fixed order
    for name, tensor in wanted.items():
        np.testing.assert_allclose(found[name], tensor, rtol=0, atol=slack, err_msg=name)
