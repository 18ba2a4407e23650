import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import InputError, convert, load
from mlx_hadamard.quant.factors import factorize
from mlx_hadamard.quant.feedback import for_noisy_inputs
from support.models import TOKENS, cached_logits, config_of, edited, mean_kl, stock
from support.oracle import assert_close, distance, kl, normal, wide

pytestmark = pytest.mark.filterwarnings("ignore:Low-bit activations are simulated")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"act_bits": 4}),
        ("gpt2", {"act_bits": 4, "rotation": "none"}),
        ("mixtral", {"act_bits": 4, "rotation": "fused"}),
    ],
)
def test_mlx_lm_rounds_the_same_activations(source, converted, tmp_path, kind, settings):
    folder = converted(source(kind), **settings)
    precise = edited(folder, tmp_path / "in", None, lambda c: c["hadamard"].pop("activations"))
    theirs = stock(folder)(TOKENS)
    # A value near a boundary may round the other way, so most tokens agree, not all.
    difference = np.median(kl(theirs, cached_logits(load(folder)[0])))
    assert difference < 0.1 * np.median(kl(theirs, stock(precise)(TOKENS)))


def test_mlx_lm_rounds_the_same_activations_to_a_float_format(source, converted, tmp_path):
    # One block is compared, because in these modes mlx-lm's embedding always gives bfloat16.
    folder = converted(source("qwen2"), act_bits=4, mode="nvfp4")
    precise = edited(folder, tmp_path / "in", None, lambda c: c["hadamard"].pop("activations"))
    models, x = (load(folder)[0], stock(folder), stock(precise)), normal(1, 24, 128)
    ours, theirs, unrounded = (model.layers[0](x, "causal") for model in models)
    assert distance(ours, theirs) < 0.2 * distance(unrounded, theirs)


def test_eight_bits_cost_little_and_rotation_saves_four(source, converted):
    exact = load(source())[0]

    def error(**settings):
        return mean_kl(exact, load(converted(source(), **settings))[0])

    assert error(act_bits=8) < 1.25 * error() < error(act_bits=4)
    assert error(act_bits=4) < 0.6 * error(act_bits=4, rotation="none")


def test_the_output_says_what_is_simulated_and_only_it_needs_format_2(source, converted):
    folder = converted(source(), act_bits=4)
    assert "simulated" in (folder / "README.md").read_text()
    versions = [config_of(x)["hadamard"]["format_version"] for x in (converted(source()), folder)]
    assert versions == [1, 2]


def test_weights_for_noisy_inputs_solve_the_least_squares_problem():
    x, weight = normal(500, 288) @ normal(288, 288), normal(9, 288)
    noise = 25 * mx.exp(normal(288))
    hessian = x.T @ x / 500
    found = for_noisy_inputs(weight, noise, factorize(hessian + mx.diag(noise), 32, 1e-9), 0)
    wanted = wide(weight) @ wide(hessian) @ np.linalg.inv(wide(hessian) + np.diag(wide(noise)))
    assert_close(found, wanted, 1e-4)


@pytest.mark.parametrize(
    ("settings", "said"), [({"act_bits": 6}, "4, 8"), ({"act_bits": 8, "quantize": False}, "needs")]
)
def test_bad_settings_are_refused(source, tmp_path, settings, said):
    with pytest.raises(InputError, match=said):
        convert(source(), tmp_path / "out", **settings)


@pytest.mark.parametrize("change", [{"group_size": 7}, {"bits": 3}, {"paths": ["model.norm2"]}])
def test_a_damaged_record_is_refused(source, converted, tmp_path, change):
    def damage(config):
        config["hadamard"]["activations"][0] |= change

    with pytest.raises(InputError, match="model"):
        load(edited(converted(source(), act_bits=4), tmp_path / "in", None, damage))
