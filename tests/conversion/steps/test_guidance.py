"""What the gradients tell the solver."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import convert, load
from mlx_hadamard.conversion import job
from mlx_hadamard.conversion.budget import costs
from mlx_hadamard.conversion.calibrate import backward, gradients, taps
from mlx_hadamard.conversion.calibrate.sensitivity import Sensitivity
from mlx_hadamard.conversion.solve import stages
from mlx_hadamard.quant import covariance
from support import seeded
from support.models import mean_kl
from support.oracle import assert_close, wide
from support.small_configs import small_config

RANDOM = mx.array(np.random.default_rng(0).integers(4, 260, (4, 250)))


@pytest.fixture
def short(monkeypatch, text):
    """Settings under which a short text guides the solver as a long one does."""
    monkeypatch.setattr(job, "_LEAST_GUIDING_TOKENS", 0)
    monkeypatch.setattr(job, "_WIDEST_REFITTED", 0)
    monkeypatch.setattr(covariance, "_NOISY_TOKENS", 0)
    return dict(calibration=text, calibration_tokens=1024)


@pytest.fixture
def covariances(monkeypatch):
    """Those that the solver is given, with the rows in their own order."""
    found, solve = {}, stages.quantize_group

    def watched(stage, group, plan, *rest):
        for path in (path for path in group.paths if plan.infos[path].covariance):
            (slab,), (rows,) = wide((own := plan.infos[path].covariance).slabs), own.rows
            found[path] = slab[np.argsort(rows)][:, np.argsort(rows)]
        return solve(stage, group, plan, *rest)

    monkeypatch.setattr(stages, "quantize_group", watched)
    return found


@pytest.mark.parametrize(("kind", "mode"), [("llama", "affine"), ("mixtral", "mxfp4")])
def test_a_guided_solver_comes_closer(source, short, tmp_path, monkeypatch, kind, mode):
    settings = dict(mode=mode, rotation="none", calibration_tokens=4096)
    convert(source(kind), tmp_path / "guided", **settings)
    monkeypatch.setattr(job, "_LEAST_GUIDING_TOKENS", 1 << 30)
    convert(source(kind), tmp_path / "plain", **settings)
    exact = load(source(kind))[0]
    guided, plain = (mean_kl(exact, load(tmp_path / x)[0], RANDOM) for x in ("guided", "plain"))
    assert guided < 0.9 * plain


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_a_covariance_follows_its_rows_through_the_folds(
    source, short, covariances, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(covariance, "_LEAST_DAMPING", 1e-4)
    monkeypatch.setattr(taps, "_CAPPED_SHARE", 0)
    # Rounding would change a few of the tokens that are drawn.
    monkeypatch.setattr(taps.kernels, "sample", lambda _, x: (260 * x).astype(mx.int32))
    convert(source(kind), tmp_path / "folded", rotation="fused", bits=8, **short)
    followed = dict(covariances)
    with pytest.warns(UserWarning, match="quantized already"):
        convert(tmp_path / "folded", tmp_path / "again", rotation="none", bits=8, **short)
    assert len(followed) >= 8 and followed.keys() == covariances.keys()
    for path, measured in covariances.items():
        found = followed[path] * measured.trace() / followed[path].trace()
        assert np.linalg.norm(found - measured) < 0.05 * np.linalg.norm(measured), path


def test_passes_add_up_and_an_interrupted_one_is_not_counted_twice(
    source, short, covariances, tmp_path, monkeypatch
):
    convert(source(), tmp_path / "once", **short)
    at_once, save, saved = dict(covariances), Sensitivity.save, []
    monkeypatch.setattr(backward, "_TOKENS_OF_A_PASS", 512)

    def failing(self, *where):
        saved.append(self.tokens)
        if len(saved) == 5:
            raise KeyboardInterrupt
        save(self, *where)

    monkeypatch.setattr(Sensitivity, "save", failing)
    with pytest.raises(KeyboardInterrupt):
        convert(source(), tmp_path / "twice", **short)
    convert(source(), tmp_path / "twice", **short)
    assert saved == [512] * 3 + [1024] * 4
    for path, whole in at_once.items():
        assert np.linalg.norm(covariances[path] - whole) < 0.02 * np.linalg.norm(whole)


def test_a_model_without_a_gradient_is_solved_without(source, short, tmp_path, monkeypatch):
    def lacking(*_):
        raise ValueError("[Primitive::vjp] Not implemented for Sort.")

    monkeypatch.setattr(gradients, "backward_pass", lacking)
    with pytest.warns(UserWarning, match="no gradient"):
        assert convert(source(), tmp_path / "out", **short).kl < 0.02


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_never_calls_its_decoder_layers_converts(short, tmp_path):
    folder = seeded.write_model(tmp_path / "in", small_config("iquestloopcoder"))
    assert convert(folder, tmp_path / "out", bpw=7, **short | {"calibration_tokens": 64}).kl < 0.02


def test_a_budget_does_not_count_on_errors_that_were_fitted_to_its_own_tokens(
    source, short, tmp_path, monkeypatch
):
    measured, measure = [], costs.measure_costs
    monkeypatch.setattr(
        costs, "measure_costs", lambda *a: measured.append(measure(*a)) or measured[-1]
    )
    convert(source(), tmp_path / "guided", bpw=5, **short)
    monkeypatch.setattr(job, "_LEAST_GUIDING_TOKENS", 1 << 30)
    convert(source(), tmp_path / "plain", bpw=5, **short)
    assert measured[0] == measured[1]


def test_tokens_are_weighed_by_their_prices_and_the_rest_alike():
    prices = np.tile(np.float32([[1, 3], [0, 4]]), 1000)
    found = Sensitivity(4000, {"q": prices, "k": 10 * prices}, products={"q": 0, "k": 0})
    weights = found.token_weights(("q", "k"), (3, 2000))
    assert_close(mx.array(weights[:, :2]), np.array([[0.625, 1.375], [0.25, 1.75], [1, 1]]))
    assert Sensitivity(4000, {"q": prices}).token_weights(("q",), (3, 2000)) is None


def test_an_experts_rows_differ_as_far_as_its_tokens_show():
    sums, picks = np.float32([[1, 3], [1, 3], [0, 0]]), np.float32([1e7, 2048, 0])
    found = Sensitivity(1, channels={"up": sums}, picks={"up": picks}).row_gradients("up")
    assert found == pytest.approx([0.5, 1.5, 0.75, 1.25, 1, 1], rel=1e-3)
