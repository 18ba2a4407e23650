"""Decoding with one CUDA launch a decoder layer, on a GPU or through the shim."""

import copy

import mlx.core as mx
import pytest
from mlx_lm.models.cache import BatchKVCache, make_prompt_cache, trim_prompt_cache

from mlx_hadamard import kernels, load
from mlx_hadamard.kernels.gpu import chain, cuda, decode
from mlx_hadamard.models import layers
from support.models import TOKENS, stock
from support.oracle import distance


@pytest.fixture
def pair(request, source, converted, monkeypatch):
    """Gives a model on the kernels, and what runs it plainly in float32."""

    def make(kind="llama", **changes):
        folder = converted(source(kind, **changes), dtype="float16")
        exact = stock(folder)
        exact.set_dtype(mx.float32)
        request.getfixturevalue("on_cuda")
        monkeypatch.setattr(layers, "_widen", lambda *_: None)
        return load(folder)[0], exact

    return make


@pytest.fixture
def links(monkeypatch):
    """The number of links in each chain that has run."""
    counts, run = [], chain.Chain.__call__

    def counted(self, *args, **kwargs):
        counts.append(len(self.code.functions))
        return run(self, *args, **kwargs)

    monkeypatch.setattr(chain.Chain, "__call__", counted)
    return counts


def prompted(model, tokens, cache=None):
    cache = cache or make_prompt_cache(model)
    with kernels.reference_only():  # the shim is slow
        model(tokens, cache=cache)
    return cache


def stepped(model, tokens, cache):
    steps = [model(tokens[:, i : i + 1], cache=cache) for i in range(tokens.shape[1])]
    return mx.concatenate(steps, axis=1)


def close(found, wanted):
    return max(distance(found[:, i], wanted[:, i]) for i in range(wanted.shape[1])) < 0.01


@pytest.mark.parametrize(
    ("kind", "counts"), [("qwen3", {5}), ("gemma2", {7}), ("gpt_neox", {5}), ("qwen3_moe", {1, 5})]
)
def test_logits_equal_those_of_float32(pair, links, kind, counts):
    (model, exact), tokens = pair(kind), TOKENS[:1, :12]
    assert close(
        stepped(model, tokens[:, 9:], prompted(model, tokens[:, :9])), exact(tokens)[:, 9:]
    )
    assert set(links) == counts


@pytest.mark.parametrize("prompt", [5, 11])
def test_a_sliding_window_fills_and_turns_without_disturbing_a_copy(pair, prompt):
    (model, exact), tokens = pair("gemma3_text", sliding_window=7), TOKENS[:1, : prompt + 4]
    cache, wanted = prompted(model, tokens[:, :prompt]), exact(tokens)[:, prompt:]
    assert close(stepped(model, tokens[:, prompt:-1], cache), wanted[:, :-1])
    saved = copy.deepcopy(cache)
    stepped(model, TOKENS[1:, :2], cache)
    assert close(stepped(model, tokens[:, -1:], saved), wanted[:, -1:])


def test_a_long_context_in_parts_and_past_a_growth_of_the_cache(pair, links, monkeypatch):
    monkeypatch.setattr(decode, "_LONG", 1)
    (model, exact), tokens = pair("qwen3"), mx.tile(TOKENS[:1], (1, 11))[:, :258]
    monkeypatch.setattr(cuda, "multiprocessors", lambda: 7)
    found = stepped(model, tokens[:, 254:], prompted(model, tokens[:, :254]))
    assert close(found, exact(tokens)[:, 254:])
    assert set(links) == {6}


def test_a_batch_of_unequal_lengths(pair, links):
    model, exact = pair("qwen3")
    cache = prompted(model, TOKENS[:, :8], [BatchKVCache([0, 3]) for _ in model.layers])
    found = stepped(model, TOKENS[:, 8:11], cache)
    assert close(found[:1], exact(TOKENS[:1, :11])[:, 8:])
    assert close(found[1:], exact(TOKENS[1:, 3:11])[:, 5:])
    assert set(links) == {9} and cache[0].offset.tolist() == [11, 8]


def test_copies_and_trims_of_a_cache(pair):
    (model, exact), tokens, other = pair("qwen3"), TOKENS[:1, :12], TOKENS[1:, :2]
    cache, wanted = prompted(model, tokens[:, :7]), exact(tokens)
    stepped(model, tokens[:, 7:9], cache)
    fork = copy.deepcopy(cache)
    stepped(model, other, fork)
    assert close(stepped(model, tokens[:, 9:10], cache), wanted[:, 9:10])
    prompted(model, tokens[:, 10:11], cache)
    saved = copy.deepcopy(cache)
    trim_prompt_cache(cache, 1)  # back to where the last step in place ended
    stepped(model, other, cache)
    assert close(stepped(model, tokens[:, 11:], saved), wanted[:, 11:])
