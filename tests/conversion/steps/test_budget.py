import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import dequantize_model

from mlx_hadamard import InputError, convert, kernels, load
from mlx_hadamard.conversion.budget import choice, costs
from mlx_hadamard.conversion.calibrate.sensitivity import Sensitivity
from mlx_hadamard.quant.codecs.protocol import MatrixInfo
from support.models import TOKENS, cached_logits, config_of, edited, mean_kl, stock, weights_of
from support.oracle import assert_close, normal, wide
from support.precision import in_float32

HOT_ROWS = "model.embed_tokens.hot_rows"


def bits_of(folder, path):
    schemes = config_of(folder)["quantization"]
    return schemes.get(path, schemes)["bits"]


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
    wanted = theirs(TOKENS)
    assert_close(cached_logits(in_float32(tmp_path / "out")), wanted, 1e-3)
    if kernels.on_cpu() or kind != "qwen3_5_moe":  # a GPU's bfloat16 picks some other experts
        assert_close(cached_logits(load(tmp_path / "out")[0]).astype(mx.float32), wanted, 2e-2)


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


@pytest.fixture(scope="module")
def hot(source, converted):
    original = source("llama", vocab_size=1024, tie_word_embeddings=True)
    return original, converted(original, bpw=4.5)


def test_hot_rows_are_the_frequent_tokens_and_closer_than_the_rest(hot):
    original, folder = hot
    rows, tokens = weights_of(folder)[HOT_ROWS].tolist(), mx.arange(1024)
    assert set(load(folder)[1].encode(" eti", add_special_tokens=False)) < set(rows)
    table, x = weights_of(original)["model.embed_tokens.weight"], normal(64, 128)
    for model in load(folder)[0], stock(folder):
        layer = model.model.embed_tokens
        for error in layer(tokens) - table, layer.as_linear(x).T - table @ x.T:
            squares = np.square(wide(error)).mean(axis=1)
            assert squares[rows].mean() < 0.05 * np.median(squares)


def test_the_model_file_multiplies_hot_rows_of_several_groups(source, converted):
    original = source("llama", vocab_size=1024, hidden_size=256, tie_word_embeddings=True)
    layer = stock(converted(original, bpw=4.5)).model.embed_tokens
    assert layer.hot_steps.shape[1] > 1
    table, x = weights_of(original)["model.embed_tokens.weight"], normal(64, 256)
    squares = np.square(wide(layer.as_linear(x).T - table @ x.T)).mean(axis=1)
    assert squares[layer.hot_rows.tolist()].mean() < 0.05 * np.median(squares)


def test_many_float32_tokens_meet_groups_of_128_in_the_model_file(source, converted):
    folder, tokens = converted(source(hidden_size=256), group_size=128), mx.arange(70)[None]
    dense = dequantize_model(stock(folder))
    for model in stock(folder), load(folder)[0]:
        assert_close(model(tokens), dense(tokens), 1e-4)


@pytest.mark.parametrize("damage", [lambda x: x[::-1], lambda x: x + 1024, lambda x: x * 1.0])
def test_damaged_hot_rows_are_refused(hot, tmp_path, damage):
    folder = edited(hot[1], tmp_path / "in", lambda w: w.update({HOT_ROWS: damage(w[HOT_ROWS])}))
    with pytest.raises(InputError, match=HOT_ROWS):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"bpw": 2.1}, r"smaller than --bpw \d"),
        ({"bpw": 1}, "from 2"),
        ({"bpw": float("nan")}, "from 2"),
        ({"bpw": 4, "bits": 4}, "alone"),
    ],
)
def test_a_budget_that_cannot_be_met(source, tmp_path, settings, said):
    with pytest.raises(InputError, match=said):
        convert(source(), tmp_path / "out", effort="fast", calibration_tokens=16, **settings)


def test_a_model_without_a_layer_to_quantize_has_no_budget(source, tmp_path):
    odd = source(hidden_size=72, intermediate_size=100)
    with pytest.raises(InputError, match="no layer of this model can be quantized"):
        convert(odd, tmp_path / "out", effort="fast", calibration_tokens=16, bpw=32)


def test_two_tokens_with_enormous_gradients_do_not_decide_a_cost():
    use, error = MatrixInfo((8, 4), energies=np.ones(8)), mx.ones((8, 4))
    usual = np.random.default_rng(0).exponential(size=4096)
    with_sinks = np.concatenate([[1e5, 1e5], usual[2:]])
    plain, spiked = (
        costs._cost("a", use, error, None, Sensitivity(4096, {"b": usual}, {"a": x}))
        for x in (usual, with_sinks)
    )
    assert plain == pytest.approx(usual.mean() * 4 * 32 / 2, rel=0.01)
    assert spiked == pytest.approx(plain, rel=0.01)


def test_tempering_keeps_the_difference_between_experts_and_other_layers():
    each = {"e0": 1, "e1": 1, "e2": 3, "a0": 6, "a1": 6, "a2": 2}
    units = [costs.Unit((path,), {None: (100, cost)}) for path, cost in each.items()]
    found = [item[0][1] for item in choice._tempered(units, {"e0", "e1", "e2"})]
    assert found[:2] + found[3:5] == pytest.approx([1, 1, 6, 6])
    assert 1 < found[2] < 2 and 3 < found[5] < 6
