import json

import pytest

from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.engine.generation import Generator, Sampling
from mlx_hadamard.engine.sampling import Penalty
from support.models import edited
from support.oracle import normal

PROMPT = list(range(40, 80))


def blurred(weights):
    for seed, (name, x) in enumerate(sorted(weights.items())):
        weights[name] = x * (1 + 0.15 * normal(*x.shape, seed=seed))


@pytest.mark.parametrize(
    ("kind", "bits", "temp"),
    [
        ("qwen2", None, 0),
        ("qwen2", (2, 2), 1),
        ("gemma3_text", (2, 2), 2),  # a full sliding window cannot be trimmed
        ("qwen3_5", None, 2),  # nor can a recurrent state
    ],
)
def test_a_draft_changes_no_token(source, tmp_path, kind, bits, temp):
    model = Checkpoint.open(source(kind), cache_bits=bits)
    draft = Checkpoint.open(edited(source(kind), tmp_path / "draft", blurred))
    sampling = Sampling(24, temp, seed=1, logit_bias={1: -100}, frequency=Penalty(1))
    plain, drafted = (Generator.open(model, sampling, draft=x) for x in (None, draft))
    wanted, found = plain.complete(PROMPT), drafted.complete(PROMPT)
    assert found.text == wanted.text
    ours, theirs = (x.prompt_cache._entries[0].tokens for x in (drafted, plain))
    assert ours == theirs[:-1]
    assert 0 < found.tokens_from_draft < 17  # of 18 guesses, if all were right


def test_a_draft_may_have_a_shorter_context_and_a_padded_vocabulary(cli, source):
    flags = "generate", source("qwen2"), "-p", "a" * 8, "-m", 16, "--temp", 3, "--seed", 0, "--json"
    draft = source("gpt2", n_positions=20, max_position_embeddings=20, vocab_size=288)
    wanted, found = (json.loads(cli(*flags, *x)[1]) for x in [(), ("--draft-model", draft)])
    assert found["text"] == wanted["text"] and found["tokens_from_draft"] > 0


def test_a_draft_with_another_tokenizer_is_refused(cli, source, tmp_path):
    path = edited(source(), tmp_path / "draft") / "tokenizer.json"
    vocabulary = (tokenizer := json.loads(path.read_text()))["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    status, _, errors = cli("generate", source(), "-p", "a", "--draft-model", path.parent)
    assert status == 1 and "another tokenizer" in errors
