"""Sources that mlx-lm alone misreads or refuses, against values recorded from transformers."""

import functools
import itertools
import json
import warnings

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from transformers import Qwen2_5_VLConfig

from mlx_hadamard import InputError, convert, load
from mlx_hadamard.checkpoint.config import read_config
from mlx_hadamard.checkpoint.huggingface.settings import for_mlx_lm
from mlx_hadamard.checkpoint.huggingface.unsupported import check_settings
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.conversion.calibrate import layerwise
from mlx_hadamard.model_file.corrections.table import corrected
from mlx_hadamard.models.settings import context_limit
from mlx_hadamard.models.wrappers import WRAPPERS
from support import ways
from support.models import config_of, edited, stock, weights_of
from support.oracle import assert_close, distance
from support.recorded import sources as seeded_sources
from support.recorded.sources import SOURCES, log_probabilities

RECORDED = json.loads(seeded_sources.RECORD.read_text())
TOKENS = mx.array(seeded_sources.TOKENS)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: SOURCES[name].write(tmp_path_factory.mktemp("in") / "tiny"))


def assert_as_recorded(model, name):
    np.testing.assert_allclose(
        log_probabilities(np.array(model(TOKENS))), RECORDED[name], atol=1e-3
    )
    if "longrope, long" not in name:  # whose first tokens take other factors in a shorter text
        assert max(ways.errors(model, TOKENS, model(TOKENS)).values()) < 1e-4


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SOURCES)
def test_a_source_loads_as_in_transformers(folder_of, name):
    assert_as_recorded(Checkpoint.open(folder_of(name)).model(), name)
    config = read_config(folder_of(name))
    assert for_mlx_lm(config) == config


@pytest.mark.parametrize("name", SOURCES)
def test_a_rotated_checkpoint_agrees_here_and_through_its_model_file(folder_of, converted, name):
    rotated = converted(folder_of(name), quantize=False)
    assert_as_recorded(stock(rotated), name)
    assert_as_recorded(Checkpoint.open(rotated).model(), name)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "context"),
    [
        ("mistral window", 6),
        ("gemma2 window", 6),
        ("phi3 longrope, short", 64),
        *(
            (name, 256)
            for name in (
                *("ministral windows", "qwen2 defaults", "qwen3_5_text", "mixtral dynamic rope"),
                *("qwen3_moe joined experts", "tied flag, own head", "tied only outside"),
                *("tied flag, own head in a wrapper", "deepseek_v3 negative scores"),
                *("falcon_h1 key multiplier", "minicpm3 tied"),
            )
        ),
    ],
)
def test_a_portable_output_is_right_in_stock_mlx_lm_within_its_stated_context(
    folder_of, converted, name, context
):
    output = converted(folder_of(name), rotation="fused", quantize=False)
    stated = context_limit(config_of(output))
    assert context // 2 < stated <= context
    assert ("context is lowered" in (output / "README.md").read_text()) == (context < 256)
    found = log_probabilities(np.array(stock(output)(TOKENS)))
    np.testing.assert_allclose(found[:stated], RECORDED[name][:stated], atol=1e-3)
    assert_as_recorded(load(output)[0], name)


@pytest.mark.parametrize("settings", [{}, {"scale_attn_weights": False}])
def test_the_scales_of_gpt2_are_folded_into_its_queries(source, converted, settings):
    folder = source("gpt2", scale_attn_by_inverse_layer_idx=True, **settings)
    output = converted(folder, rotation="none", quantize=False)
    assert distance(stock(output)(TOKENS), load(folder)[0](TOKENS)) < 1e-4
    assert distance(stock(output)(TOKENS), load(source("gpt2"))[0](TOKENS)) > 0.01


@pytest.mark.parametrize(
    ("name", "key", "rotation"),
    [
        ("qwen3_moe yarn", "rope_parameters", "fused"),
        ("llama relu", "hidden_act", "none"),
        ("ernie4_5_moe choice bias", "e_score_correction_bias", "fused"),
    ],
)
def test_a_portable_output_that_would_be_wrong_is_refused(folder_of, tmp_path, name, key, rotation):
    with pytest.raises(InputError, match=f"does not compute {key}.*--rotation online"):
        convert(folder_of(name), tmp_path / "out", rotation=rotation)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gemma2 window", "ministral3 window", "phi3 longrope, short"])
def test_a_batch_of_unequal_prompts_matches_one_at_a_time(folder_of, name):
    model, tokenizer = load(folder_of(name))
    prompts = [tokenizer.encode(text) for text in ("Light falls on wide", "the")]
    together = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=8).texts
    alone = [mlx_lm.generate(model, tokenizer, prompt, max_tokens=8) for prompt in prompts]
    assert [text.strip() for text in together] == [text.strip() for text in alone]


def test_a_head_that_repeats_the_embedding_is_stored_once(source, converted, tmp_path):
    def repeat(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"]

    rotated = converted(edited(source(), tmp_path / "in", repeat), quantize=False)
    assert "lm_head.weight" not in weights_of(rotated) and config_of(rotated)["tie_word_embeddings"]


@pytest.mark.parametrize("kind", ["qwen2", "gpt_neox", "deepseek_v3"])
def test_a_missing_head_is_not_made_up(source, tmp_path, kind):
    head = "embed_out.weight" if kind == "gpt_neox" else "lm_head.weight"
    with pytest.raises(InputError, match=f"lacks the tensor .*{head}"):
        load(edited(source(kind), tmp_path / "in", lambda weights: weights.pop(head)))


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("llama", {"hidden_act": "xielu"}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("olmoe", {"clip_qkv": 0.5}),
    ],
)
def test_a_setting_that_cannot_be_computed_is_refused(source, tmp_path, kind, change):
    experts = dict(num_experts=4, num_experts_per_tok=2) if kind == "olmoe" else {}
    with warnings.catch_warnings(action="error", category=UserWarning):
        load(source(kind, **experts))
    folder, (key,) = source(kind, **experts, **change), change
    with pytest.raises(InputError, match=f"cannot compute {key}"):
        load(folder)
    with pytest.raises(InputError, match=f"cannot compute {key}"):
        convert(folder, tmp_path / "out")


def test_a_checkpoint_that_was_written_with_such_a_setting_still_opens(source, converted, tmp_path):
    folder = converted(source(), rotation="none")
    edited(folder, tmp_path / "old", config=lambda c: c.update(hidden_act="xielu"))
    with pytest.warns(UserWarning, match="cannot compute hidden_act"):
        assert_close(load(tmp_path / "old")[0](TOKENS), load(folder)[0](TOKENS), 1e-4)
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match="hidden_act"):
        convert(tmp_path / "old", tmp_path / "out")


def test_a_config_that_transformers_rejects_must_leave_nothing_in_doubt():
    config = dict(model_type="qwen2", use_cache="yes", rope_theta=500.0)
    assert for_mlx_lm(config)["rope_theta"] == 500
    del config["rope_theta"]  # 10,000 in transformers, and 1,000,000 in mlx-lm
    with pytest.raises(InputError, match="rejects config.json.*state rope_theta"):
        for_mlx_lm(config)


@pytest.mark.parametrize(
    ("kind", "usual", "moved"),
    [
        ("minicpm3", {}, {"rope_parameters": {"rope_type": "yarn", "mscale_all_dim": 1.5}}),
        ("recurrent_gemma", {"conv1d_width": 4}, {"conv1d_width": 8}),
    ],
)
def test_a_key_that_mlx_lm_reads_but_computes_otherwise_is_named(kind, usual, moved):
    check_settings({"model_type": kind} | usual)
    with pytest.raises(InputError, match=next(iter(moved))):
        check_settings({"model_type": kind} | moved)


@pytest.mark.parametrize(("eps", "stock_differs"), [(1e-5, False), (0.1, True)])
def test_every_norm_of_recurrent_gemma_has_the_stated_epsilon(eps, stock_differs):
    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, vocab_size=32)
    config = sizes | dict(model_type="recurrent_gemma", num_hidden_layers=3, rms_norm_eps=eps)
    model, *_, keys = corrected(for_mlx_lm(config))
    norms = [module for name, module in model.named_modules() if name.endswith("norm")]
    assert len(norms) == 7 and ("rms_norm_eps" in keys) == stock_differs
    for norm in norms:
        norm.weight = mx.zeros(32)
        np.testing.assert_allclose(norm(mx.full(32, 0.1)), 0.1 / np.sqrt(0.01 + eps), rtol=1e-5)


def test_transformers_reads_a_scaled_rope_in_the_layout_for_mlx_vlm():
    rope = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32)
    inner = dict(max_position_embeddings=128, rope_parameters=rope | {"mrope_section": [4, 2, 2]})
    config = for_mlx_lm(dict(model_type="qwen2_5_vl", text_config=inner, vision_config={}))
    read = Qwen2_5_VLConfig.from_dict(WRAPPERS["qwen2_5_vl"].remapped(config)).text_config
    assert read.rope_parameters.items() >= rope.items() and read.max_position_embeddings == 128


def test_a_refusal_names_the_setting_behind_it(source, tmp_path):
    def untie(weights):
        weights["lm_head.weight"] = -weights["model.embed_tokens.weight"]

    with pytest.raises(InputError, match="lm_head.weight.*cannot compute tie_word_embeddings"):
        load(edited(source("cohere", tie_word_embeddings=True), tmp_path / "in", untie))


def test_gemma3n_needs_no_keys_and_values_in_the_layers_that_share_them(folder_of, tmp_path):
    def without(layers):
        def edit(weights):
            for layer, part in itertools.product(layers, ("k_proj", "v_proj", "k_norm")):
                end = f"layers.{layer}.self_attn.{part}.weight"
                del weights[next(name for name in weights if name.endswith(end))]

        return edited(folder_of("gemma3n shared keys"), tmp_path / f"from {layers[0]}", edit)

    assert_as_recorded(Checkpoint.open(without([2, 3])).model(), "gemma3n shared keys")
    with pytest.raises(InputError, match=r"lacks the tensor .*layers\.1\."):
        load(without([1, 2, 3]))


@pytest.mark.parametrize("at_once", [1, 3])
def test_gemma3n_is_calibrated_alike_in_slices(
    folder_of, converted, monkeypatch, text, tmp_path, at_once
):
    folder, settings = (
        folder_of("gemma3n shared keys"),
        dict(quantize=False, calibration_tokens=512),
    )
    whole = weights_of(converted(folder, **settings))  # of four windows, as it has four streams
    monkeypatch.setattr(layerwise, "windows_at_once", lambda *_: at_once)
    convert(folder, tmp_path / "out", effort="fast", calibration=text, **settings)
    scales = {k: x for k, x in weights_of(tmp_path / "out").items() if k.endswith("input_scales")}
    assert scales and all(distance(x, whole[name]) < 2e-3 for name, x in scales.items())
