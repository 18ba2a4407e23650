import contextlib
import io
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache

from mlx_hadamard import InputError, load, perplexity
from mlx_hadamard.cache.packed import UNPACKED
from mlx_hadamard.engine.generation import Generator, Sampling
from support.models import TEXT, cached_logits, edited
from support.oracle import assert_close, kl, log_softmax

TOKENS = mx.array(np.random.default_rng(0).integers(4, 260, (1, 90)))
PACKED, SLIDING = "RotatedKVCache", "RotatingKVCache"


@pytest.mark.parametrize(
    ("kind", "caches"),
    [
        ("llama", [PACKED] * 2),
        ("gpt2", [PACKED] * 2),
        ("gemma2", [PACKED] * 2),  # capped scores
        ("gemma3_text", [SLIDING, PACKED]),
        ("gemma4_text", [SLIDING, PACKED]),  # later layers share these
        ("gpt_oss", [SLIDING, PACKED]),  # attention sinks
        ("qwen3_5", ["ArraysCache", PACKED]),
    ],
)
def test_more_bits_come_closer_and_other_layers_stay(source, kind, caches):
    exact, errors = cached_logits(load(source(kind))[0], TOKENS, 84)[:, 84:], []
    for bits in 2, 4, 8:
        model = load(source(kind), kv_bits=bits)[0]
        assert [type(cache).__name__ for cache in make_prompt_cache(model)] == caches
        errors.append(kl(exact, cached_logits(model, TOKENS, 84)[:, 84:]).mean())
    assert errors[0] > 1.5 * errors[1] > 30 * errors[2] > 0 and errors[2] < 1e-3


def with_large_queries(folder, target, name, factors):
    """The tensor `name` of each decoder layer's attention is multiplied by that layer's factor."""

    def magnify(weights):
        for index, factor in enumerate(factors):
            weights[f"model.layers.{index}.self_attn.{name}.weight"] *= factor

    return edited(folder, target, magnify)


HELIUM = dict(head_dim=32, attention_bias=False, mlp_bias=False)  # its family is not described


@pytest.mark.parametrize(
    ("kind", "changes", "name", "factors", "bits"),
    [
        ("qwen2", {}, "q_proj", [30], [(8, 4), (4, 4)]),
        ("qwen2", {}, "q_proj", [1000], [(UNPACKED, 4), (4, 4)]),
        ("helium", HELIUM, "q_proj", [30], [(8, 4), (4, 4)]),
        ("deepseek_v3", {"qk_rope_head_dim": 32}, "q_b_proj", [30], [(8, 8), (4, 4)]),
    ],
)
def test_layers_with_large_queries_get_wider_keys(
    source, tmp_path, kind, changes, name, factors, bits
):
    folder = with_large_queries(source(kind, **changes), tmp_path / "in", name, factors)
    model, exact = load(folder, kv_bits=4)[0], load(folder)[0](TOKENS)[:, 60:]
    assert model.make_cache.bits == bits

    def error():
        model(TOKENS[:, :60], cache=(cache := make_prompt_cache(model)))
        return kl(exact, model(TOKENS[:, 60:], cache=cache)).mean()

    wide = error()
    model.make_cache = replace(model.make_cache, bits=[each and (4, 4) for each in bits])
    assert wide < 0.2 * error()


@pytest.mark.parametrize(
    ("factors", "bits"),
    [
        ([1, 1, 1, 30], 8),  # the last layer reads the second's keys
        ([1, 1, 30, 1], 4),  # and the third a sliding window's
    ],
)
def test_keys_are_widened_for_the_queries_that_read_them(source, tmp_path, factors, bits):
    folder = with_large_queries(source("gemma4_text"), tmp_path / "in", "q_norm", factors)
    assert load(folder, kv_bits=4)[0].make_cache.bits == [None, (bits, 4)]


def test_wider_keys_in_a_batch_and_in_a_saved_cache(source, tmp_path):
    folder = with_large_queries(source("qwen2"), tmp_path / "in", "q_proj", [1000, 30])
    model, path = load(folder, kv_bits=4)[0], str(tmp_path / "cache.safetensors")
    assert model.make_cache.bits == [(UNPACKED, 4), (8, 4)]
    prompts, caches = (TOKENS[:, :80], TOKENS[:, 20:80]), []
    for prompt in prompts:
        model(prompt, cache=(cache := make_prompt_cache(model)))
        save_prompt_cache(path, cache)
        caches.append(load_prompt_cache(path))
        mx.eval([layer.state for layer in caches[-1]])
    rows = [layers[0].merge(layers) for layers in zip(*caches, strict=True)]
    steps = [model(mx.tile(TOKENS[:, i : i + 1], (2, 1)), cache=rows) for i in range(80, 90)]
    for found, start in zip(mx.concatenate(steps, axis=1), (0, 20), strict=True):
        assert kl(load(folder)[0](TOKENS[:, start:])[0, -10:], found).mean() < 2e-3


def test_queries_too_large_for_any_bits_are_reported(source, tmp_path):
    folder = with_large_queries(source("qwen2"), tmp_path / "in", "q_proj", [1000, 1000])
    with pytest.warns(UserWarning, match="queries are so large"):
        model = load(folder, kv_bits=4)[0]
    assert type(make_prompt_cache(model)[0]).__name__ == "KVCache"


def test_heads_that_cannot_be_packed_are_reported(source):
    with pytest.warns(UserWarning, match="cache stays as it is"):
        model = load(source("mistral", head_dim=48), kv_bits=4)[0]
    assert type(make_prompt_cache(model)[0]).__name__ == "KVCache"


def test_perplexity_is_that_of_decoding(source, converted, text):
    folder, settings = converted(source()), dict(context=120, windows=1, bos=False)
    model, tokenizer = load(folder, key_bits=2, value_bits=3)
    tokens = tokenizer.encode(text.read_text(encoding="utf-8"))[:120]
    logits = cached_logits(model, mx.array([tokens[:-1]]), 1)[0]
    wanted = np.exp(-log_softmax(logits)[range(119), tokens[1:]].mean())
    found = perplexity(folder, text, kv_bits=3, key_bits=2, reference=folder, **settings)
    assert found.perplexity == pytest.approx(wanted, rel=2e-3) and found.kl > 1e-3
    assert found.reference_perplexity == perplexity(folder, text, **settings).perplexity


@pytest.mark.parametrize("command", [("generate", "--prompt", "-"), ("chat",)])
def test_the_flags_reach_the_commands(source, cli, monkeypatch, command):
    folder, prompt = source("qwen2"), TEXT[:120].replace("\n", " ").strip()

    def in_python(**bits):
        generator = Generator(*load(folder, **bits), None, Sampling(30, temp=1, seed=0))
        return generator.complete(generator.encode([{"role": "user", "content": prompt}])).text

    monkeypatch.setattr("sys.stdin", io.StringIO(prompt))
    flags = "-m", 30, "--temp", 1, "--seed", 0, "--kv-bits", 3, "--key-bits", 2
    output = cli(*command, folder, *flags)[1]
    assert output[:-1] == in_python(key_bits=2, value_bits=3) != in_python()


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", {}),
        ("mistral", {"sliding_window": 50}),  # a mask that hides more than the padding
        ("gemma3_text", {}),
        ("gpt_oss", {}),  # it unpacks the cache for an attention of its own
    ],
)
def test_unequal_prompts_in_mlx_lms_batch_give_what_each_gives_alone(source, kind, changes):
    model = load(source(kind, **changes), kv_bits=2)[0]
    prompts = [TOKENS[0, :length].tolist() for length in (62, 3, 45)]
    with contextlib.closing(BatchGenerator(model, max_tokens=5)) as batch:
        found = {uid: [] for uid in batch.insert(prompts)}
        while responses := batch.next_generated():
            for response in responses:
                found[response.uid].append((response.token, response.logprobs))
    for prompt, steps in zip(prompts, found.values(), strict=True):
        tokens, logprobs = zip(*steps, strict=True)
        alone = cached_logits(model, mx.array([[*prompt, *tokens[:-1]]]), len(prompt) - 1)
        assert_close(mx.stack(logprobs), log_softmax(alone[0, -5:]), 1e-4)


@pytest.mark.parametrize(
    ("settings", "said"), [({"kv_bits": 5}, "2, 3, 4 or 8"), ({"key_bits": 4}, "both")]
)
def test_bad_bits_are_refused(source, settings, said):
    with pytest.raises(InputError, match=said):
        load(source(), **settings)
