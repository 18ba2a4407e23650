"""Types whose batches or caches mlx-lm gets wrong. The reference is one pass without a cache."""

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

import seeded
import ways
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.portable.recurrent import READS_PADDING
from support.models import TOKENS
from support.oracle import assert_close
from sweep_architectures import small_config

_CHANGES = {
    "falcon_mamba": dict(model_type="falcon_mamba"),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"] * 2),
}


def plain_model(folder, kind):
    config = small_config(kind.removeprefix("falcon_") if kind == "falcon_mamba" else kind)
    return Checkpoint.open(
        seeded.write_model(folder, config | _CHANGES.get(kind, {}))
    ).plain_model()


@pytest.mark.parametrize("kind", [*READS_PADDING, "gemma2", "gpt_bigcode", "plamo3"])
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
