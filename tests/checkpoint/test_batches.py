"""Types whose batches or caches mlx-lm gets wrong. The reference is one pass without a cache."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.engine.runner import Runner
from mlx_hadamard.model_file.corrections.recurrent import READS_PADDING
from support import seeded, ways
from support.models import TOKENS
from support.oracle import assert_close
from support.small_configs import small_config

_CHANGES = {
    "falcon_mamba": dict(model_type="falcon_mamba"),
    "llama": dict(rope_parameters=dict(rope_type="dynamic", rope_theta=500.0, factor=2.0)),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"] * 2),
}


def plain_model(folder, kind):
    config = small_config("mamba" if kind == "falcon_mamba" else kind)
    return Checkpoint.open(
        seeded.write_model(folder, config | _CHANGES.get(kind, {}))
    ).plain_model()


@pytest.mark.parametrize("kind", [*READS_PADDING, "gemma2", "gpt_bigcode", "llama", "plamo3"])
def test_one_pass_cached_decoding_and_a_batch_agree(tmp_path, kind):
    model = plain_model(tmp_path / "tiny", kind)
    errors = ways.errors(model, TOKENS[:1], model(TOKENS[:1]))
    assert len(errors) == 3 and all(error < 1e-4 for error in errors.values())


def test_a_state_skips_padding_on_the_left_too(tmp_path):
    model = plain_model(tmp_path / "tiny", "mamba")
    cache = make_prompt_cache(model)
    for layer in cache:
        layer.left_padding = mx.array([0, 5])
    model(TOKENS[:, :8], cache=cache)
    found = model(TOKENS[:, 8:9], cache=cache)
    assert_close(found[1], model(TOKENS[1:, 5:9])[0, -1:], 1e-4)
    assert_close(found[0], model(TOKENS[:1, :9])[0, -1:], 1e-4)


def test_a_model_that_fails_in_a_batch_is_not_given_one(source, tmp_path):
    tokenizer = Checkpoint.open(source()).tokenizer()
    model = plain_model(tmp_path / "tiny", "gpt_bigcode")
    assert Runner(model, tokenizer, None, None).batches
    model.transformer.__class__ = type(model.transformer).__bases__[-1]  # mlx-lm's own again
    assert not Runner(model, tokenizer, None, None).batches
