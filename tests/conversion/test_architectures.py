"""Rotation alone changes nothing, and with the solver 4 bits beat plain rounding."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

from mlx_hadamard import convert, load
from mlx_hadamard.checkpoint.building import dense_weights, empty_model
from mlx_hadamard.checkpoint.loading import Checkpoint
from support import seeded
from support.models import (
    TEXT,
    TOKENS,
    cached_logits,
    config_of,
    edited,
    mean_kl,
    stock,
    weights_of,
)
from support.oracle import assert_close, distance

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def original(folder):
    return Checkpoint.open(folder).plain_model()


def rounded(folder, **scheme):
    """What `mlx_lm.convert -q` makes, but with the routers left precise, as ours are."""
    checkpoint = Checkpoint.open(folder)
    model = empty_model(checkpoint.config)
    model.load_weights(
        list(dense_weights(checkpoint.plain_model(), mx.float32).items()), strict=False
    )
    if "gemma3" in checkpoint.config["model_type"]:
        model.sanitize({})  # which ties its head

    def wanted(path, module):
        return hasattr(module, "to_quantized") and not path.endswith((".gate", "router", "_gate"))

    nn.quantize(model, **scheme, class_predicate=wanted)
    return model.eval()


def assert_unchanged(source, rotated):
    wanted, model = load(source)[0](TOKENS), load(rotated)[0]
    assert_close(model(TOKENS), wanted, 1e-4)
    assert_close(cached_logits(model), wanted, 1e-4)
    before, after = (dense_weights(original(folder), mx.float32) for folder in (source, rotated))
    names = [name for name, x in before.items() if x.ndim > 1]
    assert sum(distance(after[name], before[name]) > 0.1 for name in names) > len(names) / 3


@pytest.mark.parametrize("kind", seeded.FAMILIES)
def test_online_rotation_leaves_the_logits_unchanged(source, converted, kind):
    assert_unchanged(source(kind), converted(source(kind), quantize=False, dtype="float32"))


@pytest.mark.parametrize("kind", seeded.FAMILIES)
def test_fused_rotation_leaves_the_logits_unchanged_in_stock_mlx_lm(source, converted, kind):
    folder = converted(source(kind), quantize=False, rotation="fused")
    assert_unchanged(source(kind), folder)
    assert config_of(folder)["model_type"] == kind and "model_file" not in config_of(folder)
    # Stock mlx-lm gives one the other GELU, and rounds the other's embedding scale to bfloat16.
    tolerance = 2e-3 if kind in ("gpt_neox", "gemma3_text") else 1e-4
    assert_close(stock(folder)(TOKENS), original(source(kind))(TOKENS), tolerance)


@pytest.mark.parametrize("kind", seeded.FAMILIES)
def test_four_bits_beat_plain_rounding(source, converted, kind):
    exact, ours = original(source(kind)), load(converted(source(kind)))[0]
    assert mean_kl(exact, ours) < 0.9 * mean_kl(exact, rounded(source(kind)))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "mixtral", "qwen3_5", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("rotation", ["fused", "none"])
def test_ordinary_models_beat_plain_rounding_in_stock_mlx_lm(source, converted, kind, rotation):
    folder, exact = converted(source(kind), rotation=rotation), original(source(kind))
    plain = rounded(source(kind))
    assert mean_kl(exact, stock(folder)) < mean_kl(exact, plain)
    assert weights_of(folder).keys() == dict(tree_flatten(plain.parameters())).keys()  # still tied


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
def test_floating_point_modes_beat_plain_rounding(source, converted, mode):
    folder, exact = converted(source(), mode=mode), original(source())
    assert mean_kl(exact, stock(folder)) < 0.8 * mean_kl(exact, rounded(source(), mode=mode))
    assert_close(load(folder)[0](TOKENS), stock(folder)(TOKENS), 2e-2)


@pytest.mark.parametrize(("kind", "name"), [("gemma2", "model.embed_tokens"), ("qwen2", "lm_head")])
def test_a_large_mean_row_costs_no_precision(source, converted, tmp_path, kind, name):
    def shift(weights):
        weights[f"{name}.weight"] += 0.3 * mx.sin(mx.arange(128))

    folder = edited(source(kind), tmp_path / "in", shift)
    exact, ours = original(folder)(TOKENS), converted(folder)
    assert distance(stock(ours)(TOKENS), exact) < 0.6 * distance(rounded(folder)(TOKENS), exact)
    assert_close(cached_logits(load(ours)[0]), stock(ours)(TOKENS), 1e-4)
    assert f"{name}.row_mean" in weights_of(ours)


def test_more_bits_are_closer(source, converted):
    exact = original(source())
    kls = [mean_kl(exact, stock(converted(source(), bits=bits))) for bits in (2, 3, 4, 5, 6, 8)]
    assert all(finer < coarser / 2 for coarser, finer in zip(kls, kls[1:], strict=False))


@pytest.mark.parametrize("width", [576, 960, 2880, 4864, 10944, 13696])
def test_widths_that_are_not_powers_of_two(source, converted, width):
    folder = source(num_hidden_layers=1, intermediate_size=width)
    rotated = converted(folder, quantize=False)
    assert_unchanged(folder, rotated)
    assert {module["block"] for module in config_of(rotated)["hadamard"]["modules"]} == {64}


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
@pytest.mark.parametrize("width", [160, 304])
def test_fused_rotation_at_any_hidden_size(source, converted, kind, width):
    heads = dict(head_dim=32, num_attention_heads=2, num_key_value_heads=2)
    folder = source(kind, hidden_size=width, intermediate_size=4 * width, **heads)
    assert_unchanged(folder, converted(folder, quantize=False, rotation="fused"))


@pytest.mark.parametrize(("width", "said"), [(96, "groups of 32"), (100, "Left unquantized")])
def test_a_width_that_the_group_does_not_divide_is_reported(source, text, tmp_path, width, said):
    folder = source(intermediate_size=width)
    with pytest.warns(UserWarning, match=f"{said}.*down_proj"):
        result = convert(folder, tmp_path / "out", effort="fast", calibration=text)
    assert said in (tmp_path / "out/README.md").read_text() and result.kl < 0.05
    assert_close(load(tmp_path / "out")[0](TOKENS), stock(tmp_path / "out")(TOKENS), 1e-4)


@pytest.mark.parametrize("rotation", ["online", "fused"])
def test_biases_on_every_linear(source, converted, rotation):
    folder = source(attention_bias=True, mlp_bias=True, head_dim=48)
    assert_unchanged(folder, converted(folder, quantize=False, rotation=rotation))


def test_untying_is_reported(source, text, tmp_path):
    with pytest.warns(UserWarning, match=r"untied.*adds \d+%"):
        convert(source(), tmp_path / "out", quantize=False, rotation="fused", calibration=text)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False


@pytest.mark.parametrize("kind", ["gemma3_text", "gpt_oss"])
def test_fusing_beats_no_rotation_in_stock_mlx_lm(source, converted, kind):
    exact, tokens = original(source(kind)), mx.array(list(TEXT.encode()[-768:])).reshape(6, -1) + 4
    fused, plain = (stock(converted(source(kind), rotation=name)) for name in ("fused", "none"))
    assert mean_kl(exact, fused, tokens) < mean_kl(exact, plain, tokens)


@pytest.mark.parametrize("rotation", ["fused", "none"])
def test_experts_in_mxfp4_lose_nothing_in_an_ordinary_model(source, converted, rotation):
    folders = source("gpt_oss"), converted(source("gpt_oss"), rotation=rotation)
    before, after = (dense_weights(original(folder), mx.float32) for folder in folders)
    names = [name for name in before if ".experts." in name]
    assert names and all(mx.array_equal(before[name], after[name]) for name in names)


def test_the_card_says_what_could_not_be_fused(source, converted):
    card = (converted(source("gemma2"), quantize=False, rotation="fused") / "README.md").read_text()
    assert "norms write to it" in card and "the value heads" in card


@pytest.mark.parametrize("rotation", ["online", "fused"])
def test_qwen3_5_norms_are_shifted_once_and_extra_parts_are_named(source, text, tmp_path, rotation):
    extra = {"mtp.fc.weight": mx.ones((4, 4)), "model.visual.patch_embed.weight": mx.ones((4, 4))}
    folder = edited(source("qwen3_5"), tmp_path / "in", lambda weights: weights.update(extra))
    with pytest.warns(UserWarning, match="Dropped: visual"):
        convert(folder, tmp_path / "out", quantize=False, rotation=rotation, calibration=text)
    assert_close(stock(tmp_path / "out")(TOKENS), stock(source("qwen3_5"))(TOKENS), 1e-4)
    assert_unchanged(source("qwen3_5"), tmp_path / "out")


@pytest.mark.parametrize(
    ("outer", "prefix"), [("gemma3", "language_model.model."), ("gemma4", "model.language_model.")]
)
def test_gemma_with_a_vision_tower(source, text, tmp_path, outer, prefix):
    def nest_weights(weights):
        for name in list(weights):
            if not name.startswith("lm_head"):
                weights[name.replace("model.", prefix, 1)] = weights[name]
            del weights[name]
        weights["vision_tower.probe"] = mx.ones(4)

    def nest_config(config):
        inner = dict(config)
        config.clear()
        config.update(model_type=outer, text_config=inner, vocab_size=260)

    plain = source(f"{outer}_text")
    folder = edited(plain, tmp_path / "in", nest_weights, nest_config)
    with pytest.warns(UserWarning, match="Dropped: vision_tower"):
        convert(folder, tmp_path / "out", quantize=False, calibration=text)
    assert_close(cached_logits(load(tmp_path / "out")[0]), load(plain)[0](TOKENS), 1e-4)


def test_rope_parameters_reach_stock_runtimes(source, converted):
    older = source(rope_parameters=None, rope_theta=500.0)
    assert distance(stock(source())(TOKENS), stock(older)(TOKENS)) > 0.01  # mlx-lm ignores them
    folder = converted(source(), quantize=False, rotation="none")
    assert config_of(folder)["rope_theta"] == 500
    assert_close(stock(folder)(TOKENS), stock(older)(TOKENS))


def test_a_gpt2_fine_tune_with_a_prefix_and_mask_buffers(source, converted, tmp_path):
    def as_saved(weights):
        weights |= {"h.0.attn.bias": mx.ones((1, 1, 4, 4)), "h.0.attn.masked_bias": mx.array(-1e4)}
        for name in list(weights):
            weights[f"transformer.{name}"] = weights.pop(name)
        weights["lm_head.weight"] = weights["transformer.wte.weight"]

    folder = edited(source("gpt2"), tmp_path / "in", as_saved)
    assert_unchanged(source("gpt2"), converted(folder, quantize=False))


def test_routers_stay_precise_and_an_idle_expert_is_reported(source, text, tmp_path):
    router = "model.layers.0.mlp.router"

    def shun_the_last(weights):
        weights[f"{router}.bias"] = mx.array([0, 0, 0, -1e4])

    folder = edited(source("gpt_oss"), tmp_path / "in", shun_the_last)
    with pytest.warns(UserWarning, match=r"never picked them: model\.layers\.0\S* expert 3\."):
        result = convert(folder, tmp_path / "out", effort="fast", calibration=text)
    written = weights_of(tmp_path / "out")
    assert mx.array_equal(written[f"{router}.weight"], weights_of(folder)[f"{router}.weight"])
    assert all(mx.isfinite(x).all() for x in written.values()) and result.kl < 0.1
