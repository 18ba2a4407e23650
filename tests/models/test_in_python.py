"""What people do with a loaded model: threads, copies, edits and adapters."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.fuse
import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_hadamard import load
from mlx_hadamard.checkpoint.loading import Checkpoint
from support import seeded
from support.adapters import write_adapter
from support.models import TOKENS, cached_logits, stock
from support.oracle import assert_close, distance

YARN = dict(rope_type="yarn", factor=4.0, rope_theta=500.0, original_max_position_embeddings=32)


def evaluated_logits(model):
    mx.eval(logits := cached_logits(model, prompt=22))
    return logits


def assert_works_in_a_thread_and_as_a_copy(model):
    with ThreadPoolExecutor(1) as worker:
        found = worker.submit(evaluated_logits, model).result()
    assert_close(found, evaluated_logits(model), 1e-5)
    assert_close(evaluated_logits(copy.deepcopy(model)), found, 1e-5)


@pytest.mark.parametrize("kind", seeded.FAMILIES)
def test_every_family_runs_in_another_thread_and_as_a_copy(source, kind):
    assert_works_in_a_thread_and_as_a_copy(Checkpoint.open(source(kind)).model())


def test_so_do_rotated_layers_scaled_rope_and_a_packed_cache(source, converted):
    folder = converted(source(rope_parameters=YARN))
    assert_works_in_a_thread_and_as_a_copy(load(folder, kv_bits=8)[0])


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_an_edit_that_is_assigned_as_a_new_array_changes_only_that_copy(source, kind):
    model, plain = load(source(kind))[0], Checkpoint.open(source(kind)).plain_model()
    before, other = evaluated_logits(model), copy.deepcopy(model)
    for each in other, plain:
        layer = each.layers[1].mlp.up_proj
        layer.weight[:90] = 0
        layer.weight = mx.array(layer.weight)
    assert_close(evaluated_logits(other), plain(TOKENS), 1e-4)
    assert distance(before, plain(TOKENS)) > 0.01
    assert_close(evaluated_logits(model), before, 1e-6)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"act_bits": 8}), ("qwen2", {"bpw": 5.5}), ("mixtral", {}), ("gpt2", {})],
)
def test_mlx_lm_fuse_dequantizes_into_a_folder_that_loads(
    source, converted, tmp_path, monkeypatch, kind, settings
):
    folder, output = converted(source(kind), **settings), tmp_path / "out"
    wanted = write_adapter(tmp_path / "a", folder)
    flags = "--model", folder, "--adapter-path", tmp_path / "a", "--save-path", output
    monkeypatch.setattr(
        sys, "argv", ["fuse", *map(str, flags), "--dequantize", "--trust-remote-code"]
    )
    mlx_lm.fuse.main()
    for model in stock(output), load(output)[0]:
        assert not any("scales" in module for module in model.modules())
        assert distance(model(TOKENS), wanted) < (0.03 if "act_bits" in settings else 1e-3)


def test_a_users_own_layer_gets_no_transform(source, converted):
    layer = load(converted(source()))[0].layers[0]
    layer.update_modules({"mlp": {"up_proj": nn.Linear(128, 192, bias=False)}})
    assert type(layer.mlp.up_proj) is nn.Linear


@pytest.mark.parametrize("loader", [stock, lambda folder: load(folder)[0]], ids=["stock", "ours"])
@pytest.mark.parametrize("keys", [None, ["model.embed_tokens"]])
def test_dora_is_refused_on_a_rotated_layer(source, converted, loader, keys):
    settings = {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": keys}
    with pytest.raises(ValueError, match="DoRA cannot adapt"):
        linear_to_lora_layers(loader(converted(source())), 1, settings, use_dora=True)
