"""LongRoPE, whose factors change with the length of a text. The reference is one pass, no cache."""

import mlx.core as mx
import mlx_lm
import pytest
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import (
    load_prompt_cache,
    make_prompt_cache,
    save_prompt_cache,
    trim_prompt_cache,
)

from mlx_hadamard import load
from support import ways
from support.models import stock
from support.oracle import assert_close, distance
from support.recorded.sources import TOKENS, long_rope

TOKENS = mx.array(TOKENS)
LIMIT = 16


@pytest.fixture(scope="module")
def folder(source):
    return source("phi3", **long_rope(LIMIT))


def alone(model, end):
    return model(TOKENS[:, :end])[:, -1:]


@pytest.mark.parametrize("kv_bits", [None, 8])
def test_the_text_is_read_again_where_the_factors_change(folder, kv_bits):
    model = load(folder, kv_bits=kv_bits)[0]
    assert distance(alone(model, LIMIT), model(TOKENS)[:, LIMIT - 1 : LIMIT]) > 0.01
    cache, tolerance = make_prompt_cache(model), 2e-2 if kv_bits else 1e-4
    for start, end in (0, 12), (12, 16), (16, 17), (17, 20), (9, 11), (11, 24):
        trim_prompt_cache(cache, cache[0].offset - start)
        found = model(TOKENS[:, start:end], cache=cache)
        assert_close(found, model(TOKENS[:, :end])[:, start:], tolerance)


def assert_rows_as_alone(model, prompts, tolerance=1e-4):
    steps = [[alone(model, length + step + 1) for step in range(4)] for length in prompts]
    wanted = mx.concatenate([mx.concatenate(row, axis=1) for row in steps])
    assert_close(ways.batched(model, TOKENS, prompts, 4), wanted, tolerance)


@pytest.mark.parametrize("prompts", [[3, 20, 15], [15, 14, 19]], ids=["in prefill", "in decoding"])
def test_each_row_of_a_batch_changes_at_its_own_length(folder, converted, prompts):
    assert_rows_as_alone(load(folder)[0], prompts)
    assert_rows_as_alone(load(folder, kv_bits=8)[0], prompts, 2e-2)
    assert_rows_as_alone(stock(converted(folder, quantize=False)), prompts)


def test_caches_that_cannot_be_trimmed_are_made_anew(source):
    rope = long_rope(LIMIT)["rope_parameters"] | {"original_max_position_embeddings": LIMIT}
    ropes = dict.fromkeys(("full_attention", "sliding_attention"), rope)
    model = load(source("gemma3_text", head_dim=32, rope_parameters=ropes))[0]
    assert_close(ways.cached(model, TOKENS, 12)[:, -1:], alone(model, 24), 1e-4)
    assert_rows_as_alone(model, [14, 13, 19])
    assert_rows_as_alone(model, [3, 20, 15])
    assert_rows_as_alone(model, [18, 20, 15])


def test_short_answers_beside_a_long_prompt_are_as_alone(folder):
    model, tokenizer = load(folder)
    prompts = [TOKENS[0, :5].tolist(), TOKENS[0, 5:18].tolist(), TOKENS[0].tolist()]
    together = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=8).texts
    singly = [mlx_lm.batch_generate(model, tokenizer, [x], max_tokens=8).texts[0] for x in prompts]
    assert together == singly


def test_mlx_lms_quantized_cache_keeps_the_tokens(folder, converted):
    model = stock(converted(folder, quantize=False))
    model(TOKENS[:, :LIMIT], cache=(cache := make_prompt_cache(model)))
    maybe_quantize_kv_cache(cache, 0, 32, 8)
    assert cache[0].bits == 8 and cache[0].texts[0].tokens().tolist() == TOKENS[0, :LIMIT].tolist()


def test_a_cache_from_a_file_goes_on_but_cannot_pass_the_limit(folder, tmp_path):
    model, path = load(folder)[0], str(tmp_path / "cache.safetensors")
    for length in 12, 20:
        model(TOKENS[:, :length], cache=(cache := make_prompt_cache(model)))
        save_prompt_cache(path, cache)
        found = model(TOKENS[:, length : length + 1], cache=load_prompt_cache(path))
        assert_close(found, alone(model, length + 1), 1e-4)
        if length < LIMIT:
            with pytest.raises(ValueError, match="original_max_position_embeddings of 16"):
                model(TOKENS[:, length:], cache=load_prompt_cache(path))
