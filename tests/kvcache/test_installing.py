import contextlib
import io

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import make_prompt_cache

from mlx_hadamard import InputError, load, perplexity
from mlx_hadamard.run.generation import Generator, Sampling
from support.models import TEXT, cached_logits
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
