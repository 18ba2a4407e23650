"""The scheduler, step by step, so that who shares a batch with whom is not left to chance."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.engine import batching
from mlx_hadamard.engine.generation import Generator, Sampling
from mlx_hadamard.engine.prompt_cache import PromptCache
from mlx_hadamard.engine.scheduler import Request, Scheduler
from support.models import cached_logits, edited
from support.oracle import log_softmax

TOKENS = np.random.default_rng(0).integers(5, 260, 250).tolist()


class Asked:
    def __init__(self, scheduler, prompt, count=3):
        self.tokens, self.failures = [], []
        sampling = Sampling(count, temp=3, seed=len(prompt), logprobs=0)
        self.request = Request(prompt, sampling, self.tokens.append, self.failures.append)
        scheduler.submit([self.request])

    def check(self, logits_of):
        """`logits_of` gets the whole text, and the length of the prompt."""
        prompt, (ids, scores, *_) = self.request.prompt, zip(*self.tokens, strict=True)
        logits = logits_of(mx.array([[*prompt, *ids[:-1]]]), len(prompt))[0, -len(ids) :]
        assert scores == pytest.approx(log_softmax(logits)[range(len(ids)), ids], abs=1e-3)
        assert self.tokens[-1].finish_reason and not self.failures


def scheduled(folder, bits=None, concurrency=8, cache_bytes=1 << 30, **more):
    runner = Generator.open(Checkpoint.open(folder, cache_bits=bits), Sampling(), **more).runner
    return Scheduler(runner, PromptCache(runner, cache_bytes), concurrency), runner


def drain(scheduler):
    """Returns the size of the largest batch."""
    sizes = [0]
    while scheduler.busy:
        scheduler.step()
        sizes += [len(decoder.sequences) for decoder in scheduler._decoders]
    return max(sizes)


def answered(scheduler, prompt):
    asked = Asked(scheduler, prompt)
    drain(scheduler)
    return asked


def uncached(folder):
    model = Checkpoint.open(folder).plain_model()
    return lambda tokens, _: model(tokens)


@pytest.mark.parametrize("bits", [None, (2, 2)])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "gemma3_text", "qwen3_5"])
def test_texts_that_join_and_leave_a_batch_score_as_they_do_alone(source, kind, bits):
    scheduler, runner = scheduled(source(kind), bits, concurrency=3)
    shapes = [(3, 9), (45, 6), (1, 2), (50, 2)]
    asked = [
        Asked(scheduler, TOKENS[n : n + size], count) for n, (size, count) in enumerate(shapes)
    ]
    assert drain(scheduler) == 3

    def alone(tokens, length):
        return cached_logits(runner.model, tokens, max(length - 1, 1))

    for each in asked:
        each.check(alone if bits else uncached(source(kind)))


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5"])
def test_texts_take_turns_where_the_model_cannot_batch(source, monkeypatch, kind):
    scheduler, runner = scheduled(source(kind))
    runner.batches = False
    for cache in KVCache, RotatingKVCache, ArraysCache:
        monkeypatch.delattr(cache, "merge")
    asked = [Asked(scheduler, TOKENS[:size], 6) for size in (3, 90, 1, 85)]
    for _ in range(3):
        scheduler.step()
    assert len(scheduler._decoders) > 1 and drain(scheduler) == 1
    for each in asked:
        each.check(uncached(source(kind)))


def test_a_long_text_does_not_pad_many_short_ones(source, monkeypatch):
    monkeypatch.setattr(batching, "_FREE_PADDING", 0)
    scheduler, _ = scheduled(source("qwen2"))
    asked = [Asked(scheduler, TOKENS[n : n + size], 8) for n, size in enumerate([100, 2, 2, 2])]
    assert drain(scheduler) == 2
    for each in asked:
        each.check(uncached(source("qwen2")))


@pytest.mark.parametrize(
    ("kind", "cached"), [("qwen2", [0, 99, 102, 70, 70]), ("gemma3_text", [0, 83, 103, 0, 70])]
)
def test_a_prompt_starts_from_what_it_shares_with_earlier_ones(source, kind, cached):
    scheduler, _ = scheduled(source(kind))
    asked = [answered(scheduler, TOKENS[:100]) for _ in range(2)]
    turn = TOKENS[:100] + [token.id for token in asked[0].tokens] + [4] * (kind != "qwen2")
    asked += [answered(scheduler, x) for x in (turn, *(TOKENS[:70] + [n] * 20 for n in (2, 3)))]
    assert [each.request.cached for each in asked] == cached
    for each in asked[1:]:
        each.check(uncached(source(kind)))


def test_a_packed_answer_does_not_depend_on_what_was_asked_before(source):
    prompts = [TOKENS[:150], TOKENS[:150], TOKENS[:140] + [4] * 9, TOKENS[:100]]
    found = []
    for cache_bytes in 0, 1 << 30:
        scheduler, runner = scheduled(source("qwen2"), (2, 2), cache_bytes=cache_bytes)
        runner.chunk_size = 64
        found.append([answered(scheduler, prompt) for prompt in prompts])
    assert [[x.request.cached for x in each] for each in found] == [[0] * 4, [0, 149, 128, 0]]
    assert [x.tokens for x in found[0]] == [x.tokens for x in found[1]]


def test_jobs_in_line_read_what_they_share_once(source):
    scheduler, _ = scheduled(source("qwen2"))
    asked = [Asked(scheduler, TOKENS[:80] + [n] * 3, 6) for n in range(3)]
    drain(scheduler)
    assert [each.request.cached for each in asked] == [0, 80, 80]


def test_the_prompt_cache_drops_the_oldest_beyond_its_bytes(source):
    one = 2 * 2 * 2 * 256 * 32 * 4  # layers, sides, heads, tokens in a buffer, channels, bytes
    scheduler, _ = scheduled(source("qwen2"), cache_bytes=2 * one + 1000)
    cached = [answered(scheduler, [n] * 10).request.cached for n in (5, 6, 5, 7, 5, 6)]
    assert cached == [0, 0, 9, 0, 9, 0] and scheduler.prompt_cache.nbytes == 2 * one


def test_drafted_jobs_take_turns_and_reuse_both_caches(source):
    folder = source("qwen2")
    scheduler, _ = scheduled(folder, draft=Checkpoint.open(source("llama")))
    asked = [Asked(scheduler, TOKENS[:size], 8) for size in (20, 9)]
    drain(scheduler)
    asked.append(answered(scheduler, TOKENS[:30]))
    assert asked[-1].request.cached == 20
    for each in asked:
        each.check(uncached(folder))


def test_a_cancelled_job_stops_wherever_it_is(source):
    scheduler, runner = scheduled(source("qwen2"))
    runner.chunk_size = 16
    kept, decoded, read, waiting = (
        Asked(scheduler, TOKENS[n : n + size], 12) for n, size in enumerate([3, 4, 100, 5])
    )
    for _ in range(4):
        scheduler.step()
    for each in decoded, read, waiting:
        each.request.cancelled = True
    drain(scheduler)
    assert [len(each.tokens) for each in (decoded, read, waiting)] == [3, 0, 0]
    assert answered(scheduler, read.request.prompt).request.cached == 32
    kept.check(uncached(source("qwen2")))


def test_logits_that_are_not_finite_end_one_text_of_a_batch(source, tmp_path):
    def spoil(weights):
        weights["model.embed_tokens.weight"][4] = mx.nan

    scheduler, _ = scheduled(edited(source("qwen2"), tmp_path / "in", spoil))
    sound, spoilt = Asked(scheduler, TOKENS[:9], 6), Asked(scheduler, [5, 4, 6])
    drain(scheduler)
    assert "not finite" in spoilt.failures[0] and not spoilt.tokens
    sound.check(uncached(source("qwen2")))


@pytest.mark.parametrize(
    ("method", "failed"), [("__init__", [0, 0, 1]), ("absorb", [1, 1, 1]), ("step", [1, 1, 1])]
)
def test_an_error_ends_at_most_its_batch(source, monkeypatch, method, failed):
    def fail(*_):
        raise MemoryError

    scheduler, _ = scheduled(source("qwen2"))
    asked = [Asked(scheduler, TOKENS[n : n + 5], 6) for n in range(4)]
    for _ in range(2):
        scheduler.step()
    with monkeypatch.context() as patch:
        patch.setattr(batching.Batch, method, fail)
        scheduler.step()
    drain(scheduler)
    assert [len(each.failures) for each in asked] == [*failed, 0]
    assert "Memory ran out" in asked[2].failures[0]
    asked[3].check(uncached(source("qwen2")))
