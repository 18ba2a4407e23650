import io
import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_hadamard import InputError, load, perplexity
from support.models import cached_logits
from support.oracle import kl, log_softmax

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


def test_the_flags_reach_generate(source, cli):
    def text(*flags):
        arguments = "--prompt", "a long prompt, " * 8, "-m", 40, "--temp", 1, "--seed", 0, "--json"
        return json.loads(cli("generate", source(), *arguments, *flags)[1])["text"]

    assert text("--kv-bits", 8) == text() != text("--key-bits", 2, "--value-bits", 2)


def test_the_flags_reach_chat(source, cli, monkeypatch):
    def answer(*flags):
        monkeypatch.setattr("sys.stdin", io.StringIO("a long prompt, " * 8))
        return cli("chat", source(), "-m", 40, "--temp", 1, "--seed", 0, *flags)[1]

    assert answer("--kv-bits", 8) == answer() != answer("--kv-bits", 2)


@pytest.mark.parametrize(
    ("settings", "said"), [({"kv_bits": 5}, "2, 3, 4 or 8"), ({"key_bits": 4}, "both")]
)
def test_bad_bits_are_refused(source, settings, said):
    with pytest.raises(InputError, match=said):
        load(source(), **settings)
