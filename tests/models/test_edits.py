"""Weights that are edited in place, against mlx-lm's own layers with the same edits."""

import copy

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

from mlx_hadamard import compat, load
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.models import baseline
from mlx_hadamard.models.compiling import program_of
from support.models import TOKENS, cached_logits, stock
from support.oracle import assert_close, distance

FEW = TOKENS[:1, :5]


def tensor(model, ending):
    """The last parameter whose name has that ending."""
    return [x for name, x in tree_flatten(model.parameters()) if name.endswith(ending)][-1]


def zero_all(x):
    x[:] = 0


def zero_half(x):
    x[: len(x) // 2] = 0


def double(x):
    x *= 2


@pytest.mark.parametrize(
    ("kind", "ending", "edit"),
    [
        ("llama", "down_proj.scales", zero_all),
        ("llama", "k_proj.scales", zero_half),  # a view of the merged q, k and v
        ("llama", "up_proj.weight", zero_half),
        ("llama", "down_proj.input_scales", double),
        ("llama", "embed_tokens.scales", double),
        ("gemma3_text", "input_layernorm.weight", double),  # the kernels hold 1 + this
        ("gemma3_text", "model.norm.weight", double),
        ("gemma4_text", "q_norm.weight", double),  # in a layer that reads another's keys
        ("qwen3_5_moe", "switch_mlp.gate_proj.scales", zero_half),
        ("qwen3_5_moe", "in_proj_z.scales", double),
        ("deepseek_v3", "o_proj.scales", double),  # it has no fast path
    ],
)
def test_an_edit_counts_from_the_next_prompt_on(source, converted, kind, ending, edit):
    folder = converted(source(kind))
    model, plain = load(folder)[0], stock(folder)
    mx.eval(before := cached_logits(model, FEW, 2))
    for each in model, plain:
        edit(tensor(each, ending))
    mx.eval(model.parameters())
    assert distance(before, wanted := plain(FEW)) > 0.02
    assert_close(cached_logits(model, FEW, 2), wanted, 1e-3)


@pytest.mark.parametrize("trimmed", [False, True])
def test_a_prompt_of_one_token_notices_too(source, trimmed):
    model, plain = load(source())[0], Checkpoint.open(source()).plain_model()
    cache = make_prompt_cache(model)
    model(FEW, cache=cache if trimmed else None)
    trim_prompt_cache(cache, FEW.size)
    for each in model, plain:
        each.layers[1].self_attn.v_proj.weight *= 2
    assert_close(model(FEW[:, :1], cache=cache), plain(FEW[:, :1]), 1e-4)


def test_each_of_several_edits_through_one_reference_counts_and_only_in_that_copy(source):
    model, plain = load(source())[0], Checkpoint.open(source()).plain_model()
    before, other = model(FEW), copy.deepcopy(model)
    held = [tensor(each, "gate_proj.weight") for each in (other, plain)]
    for edit in double, double, zero_half:
        for x in held:
            edit(x)
        assert_close(other(FEW), plain(FEW), 1e-4)
    assert distance(before, plain(FEW)) > 0.01
    assert_close(model(FEW), before, 1e-6)
    sizes = [[len(x.instructions) for x in program_of(each).layers] for each in (model, other)]
    assert sizes == [[5, 5], [5, 7]]  # only the edited gate is parted from its stack


def test_a_decoding_step_does_not_search_the_layers(source, monkeypatch):
    model, searched = load(source())[0], []
    model(FEW, cache=(cache := make_prompt_cache(model)))
    monkeypatch.setattr(baseline.Edits, "happened", lambda self: searched.append(self))
    model(FEW[:, :1], cache=cache)
    assert len(searched) == 2  # the embedding's own few arrays, at each end


def test_with_an_unknown_mlx_every_array_counts_as_edited(source, monkeypatch):
    monkeypatch.setattr(compat, "_identity_offset", lambda: None)
    model, plain = load(source())[0], Checkpoint.open(source()).plain_model()
    for each in model, plain:
        double(tensor(each, "q_proj.weight"))
    assert_close(cached_logits(model, FEW, 2), plain(FEW), 1e-4)
