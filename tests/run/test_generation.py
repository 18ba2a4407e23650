import io
import json

import mlx.core as mx
import pytest

from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.run.generation import Generator, Sampling
from support.models import edited, stock


def greedy(folder, prompt, count):
    """Without a cache, in stock mlx-lm."""
    model, tokenizer = stock(folder), Checkpoint.open(folder).tokenizer()
    tokens = tokenizer.encode(prompt)
    for _ in range(count):
        tokens.append(model(mx.array([tokens]))[0, -1].argmax().item())
    return tokens[-count:], tokenizer


def generated(cli, *arguments):
    status, output, errors = cli("generate", *arguments, "--json")
    assert status == 0, errors
    return json.loads(output)


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [((), "<|user|>hi there</s><|assistant|>"), (("--ignore-chat-template",), "hi there")],
)
def test_the_text_is_what_stock_mlx_lm_would_choose(cli, source, converted, flags, prompt):
    folder = converted(source("qwen2"))
    tokens, tokenizer = greedy(folder, prompt, 9)
    result = generated(cli, folder, "--prompt", "hi there", "--max-tokens", 9, *flags)
    assert result["text"].strip() == tokenizer.decode(tokens).strip()
    assert result["prompt_tokens"] == len(tokenizer.encode(prompt))
    assert result["tokens_per_second"] > 0 and result["prompt_tokens_per_second"] > 0


def test_a_seed_repeats_a_sample(cli, source):
    texts = [
        generated(cli, source(), "-p", "a", "-m", 12, "--temp", 5, "--seed", n)["text"]
        for n in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_generation_stops_at_the_generation_configs_eos(cli, source, converted, tmp_path):
    folder = edited(source("qwen2", rope_theta=500.0), tmp_path / "in")
    tokens, _ = greedy(folder, "hi there", 4)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, tokens[-1]]}))
    result = generated(
        cli, converted(folder, quantize=False), "-p", "hi there", "--ignore-chat-template"
    )
    assert (result["finish_reason"], result["tokens"]) == ("stop", tokens.index(tokens[-1]) + 1)


def test_generation_ends_at_the_models_limit(cli, source):
    flags = "--ignore-chat-template", "-m", -1
    assert generated(cli, source("gpt2"), "-p", "a" * 250, *flags)["tokens"] == 6
    status, _, errors = cli("generate", source("gpt2"), "-p", "a" * 256, *flags)
    assert status == 1 and "limit of 256" in errors


@pytest.mark.parametrize("kind", ["qwen2", "gemma3_text", "qwen3_5"])
def test_a_reused_cache_gives_the_same_answers_as_a_fresh_one(source, kind):
    checkpoint = Checkpoint.open(source(kind))
    reused, start = Generator.open(checkpoint, Sampling(5)), list(range(40, 52))
    reused.complete(start)
    for prompt in [*reused._cached, 60, 61], [*start, 70], start, [9, *start]:
        assert (
            reused.complete(prompt).text
            == Generator.open(checkpoint, Sampling(5)).complete(prompt).text
        )


def test_chat_remembers_until_it_is_reset(cli, source, monkeypatch):
    prompts, complete = [], Generator.complete
    monkeypatch.setattr(
        Generator, "complete", lambda s, p, *a: prompts.append(p) or complete(s, p, *a)
    )
    monkeypatch.setattr(
        "sys.stdin", io.StringIO(f"one\n\ntwo\n{'x' * 300}\n/reset\none\n/quit\nmore\n")
    )
    status, output, errors = cli("chat", source("qwen2"), "-m", 4)
    first, second, _, again = prompts
    assert status == 0 and "limit of 256" in errors and output
    assert second[: len(first)] == first == again and len(second) > len(first) + 6
