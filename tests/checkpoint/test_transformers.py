"""Sources that mlx-lm alone misreads or refuses, against values recorded from transformers."""

import functools
import json
import warnings

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx_lm.models.cache import BatchKVCache, make_prompt_cache, trim_prompt_cache
from transformers import Qwen2_5_VLConfig

import seeded_sources
from mlx_hadamard import InputError, convert, load
from mlx_hadamard.checkpoint.config import read_config
from mlx_hadamard.checkpoint.huggingface.doubts import doubts_about
from mlx_hadamard.checkpoint.huggingface.settings import for_mlx_lm
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.models.wrappers import WRAPPERS
from mlx_hadamard.portable.corrections import corrected_model
from seeded_sources import SOURCES, log_probabilities, long_rope
from support.models import cached_logits, config_of, edited, stock, weights_of
from support.oracle import assert_close, distance

RECORDED = json.loads(seeded_sources.RECORD.read_text())
TOKENS = mx.array(seeded_sources.TOKENS)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: SOURCES[name].write(tmp_path_factory.mktemp("in") / "tiny"))


def assert_as_recorded(model, name):
    prompt = 20 if "longrope, long" in name else 3  # before that, its factors are the short ones
    for logits in model(TOKENS), cached_logits(model, TOKENS, prompt):
        np.testing.assert_allclose(log_probabilities(np.array(logits)), RECORDED[name], atol=1e-3)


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
    ("name", "noted"),
    [
        ("mistral window", "sliding_window"),
        ("qwen3_moe yarn", "rope_parameters"),
        ("llama relu", "hidden_act"),
        ("ministral windows", None),
        ("qwen2 defaults", None),
        ("qwen3_5_text", None),
        ("qwen3_moe joined experts", None),
        ("tied flag, own head", None),
        ("tied flag, own head in a wrapper", None),
        ("tied only outside", None),
    ],
)
def test_an_ordinary_output_is_right_in_stock_mlx_lm_or_says_why_not(
    folder_of, text, tmp_path, name, noted
):
    quick = dict(quantize=False, calibration=text, calibration_tokens=32)
    convert(folder_of(name), tmp_path / "out", rotation="fused", **quick)
    assert_as_recorded(load(tmp_path / "out")[0], name)
    card = (tmp_path / "out/README.md").read_text()
    assert ("may pick another tokenizer" in card) or name != "qwen3_5_text"
    if noted:
        assert f"Stock mlx-lm does not compute {noted}" in card
        assert distance(stock(tmp_path / "out")(TOKENS), load(tmp_path / "out")[0](TOKENS)) > 0.01
    else:
        assert "Stock mlx-lm does not" not in card
        assert_as_recorded(stock(tmp_path / "out"), name)


@pytest.mark.parametrize("kv_bits", [None, 8])
def test_longrope_reads_the_text_again_where_its_factors_change(source, kv_bits):
    model = load(source("phi3", **long_rope(16)), kv_bits=kv_bits)[0]
    cache, tolerance = make_prompt_cache(model), 2e-2 if kv_bits else 1e-4
    for start, end in (0, 12), (12, 16), (16, 17), (17, 20), (9, 11), (11, 24):
        trim_prompt_cache(cache, cache[0].offset - start)
        found = model(TOKENS[:, start:end], cache=cache)
        assert_close(found, model(TOKENS[:, :end])[:, start:], tolerance)


def test_longrope_in_a_batch_turns_the_keys_and_warns(source):
    model = load(source("phi3", **long_rope(16), num_hidden_layers=1))[0]  # for which it is exact
    cache, rows = [BatchKVCache([0, 6])], mx.concatenate([TOKENS, TOKENS[:, ::-1]])
    model(rows[:, :16], cache=cache)
    with pytest.warns(UserWarning, match="original_max_position_embeddings of 16"):
        found = model(rows[:, 16:17], cache=cache)
    assert_close(found[0], model(rows[:1, :17])[0, -1:], 1e-4)
    assert_close(found[1], model(rows[1:, 6:17])[0, -1:], 1e-4)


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
def test_a_setting_that_cannot_be_computed_is_named(source, text, tmp_path, kind, change):
    experts = dict(num_experts=4, num_experts_per_tok=2) if kind == "olmoe" else {}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        load(source(kind, **experts))
    folder, (key,) = source(kind, **experts, **change), change
    with pytest.warns(UserWarning, match=f"cannot compute {key}"):
        load(folder)
    with pytest.warns(UserWarning, match=f"cannot compute {key}"):
        convert(folder, tmp_path / "out", quantize=False, calibration=text, calibration_tokens=32)
    assert f"cannot compute {key}" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("kind", "usual", "moved"),
    [
        ("granitemoehybrid", {"mamba_n_groups": 1}, {"mamba_n_groups": 2}),
        ("minicpm3", {}, {"rope_parameters": {"rope_type": "yarn", "mscale_all_dim": 1.5}}),
        ("recurrent_gemma", {"conv1d_width": 4}, {"conv1d_width": 8}),
    ],
)
def test_a_key_that_mlx_lm_reads_but_computes_otherwise_is_named(kind, usual, moved):
    (key,) = moved
    assert not doubts_about({"model_type": kind} | usual)
    assert key in doubts_about({"model_type": kind} | moved)[0]


@pytest.mark.parametrize(("eps", "stock_differs"), [(1e-5, False), (0.1, True)])
def test_every_norm_of_recurrent_gemma_has_the_stated_epsilon(eps, stock_differs):
    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, vocab_size=32)
    config = sizes | dict(model_type="recurrent_gemma", num_hidden_layers=3, rms_norm_eps=eps)
    model, keys = corrected_model(for_mlx_lm(config))
    norms = [module for name, module in model.named_modules() if name.endswith("norm")]
    assert len(norms) == 7 and ("rms_norm_eps" in keys) == stock_differs
    for norm in norms:
        norm.weight = mx.zeros(32)
        np.testing.assert_allclose(norm(mx.full(32, 0.1)), 0.1 / np.sqrt(0.01 + eps), rtol=1e-5)


def test_transformers_reads_a_scaled_rope_in_the_layout_for_mlx_vlm():
    rope = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32)
    inner = dict(max_position_embeddings=128, rope_parameters=rope | {"mrope_section": [4, 2, 2]})
    config = for_mlx_lm(dict(model_type="qwen2_5_vl", text_config=inner, vision_config={}))
    read = Qwen2_5_VLConfig.from_dict(WRAPPERS["qwen2_5_vl"].respelled(config)).text_config
    assert read.rope_parameters.items() >= rope.items() and read.max_position_embeddings == 128


def test_a_refusal_names_the_setting_behind_it(source, tmp_path):
    def untie(weights):
        weights["lm_head.weight"] = -weights["model.embed_tokens.weight"]

    with pytest.raises(InputError, match="lm_head.weight.*cannot compute tie_word_embeddings"):
        load(edited(source("cohere", tie_word_embeddings=True), tmp_path / "in", untie))
