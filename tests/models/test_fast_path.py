import copy
import gc
import weakref

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache

from mlx_hadamard import kernels, load
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.kernels import selfcheck
from mlx_hadamard.models.compiling import program_of
from mlx_hadamard.program import ops
from support import seeded
from support.models import TOKENS, cached_logits, stock
from support.oracle import assert_close, distance


@pytest.mark.parametrize("kind", seeded.FAMILIES)
def test_fast_and_plain_logits_agree_in_prefill_and_decode(source, converted, kind):
    folder = converted(source(kind))
    model, plain = load(folder)[0], stock(folder)
    wanted = plain(TOKENS)
    assert_close(model(TOKENS), wanted, 1e-4)
    assert_close(cached_logits(model), wanted, 1e-4)
    assert (program_of(model) is None) == (kind == "deepseek_v3")
    assert not selfcheck.failures


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_no_further_from_float32_than_the_plain_path(source, converted, dtype):
    folder = converted(source("qwen3"), dtype=dtype)
    exact = stock(folder)
    exact.set_dtype(mx.float32)
    errors = [distance(cached_logits(m), exact(TOKENS)) for m in (load(folder)[0], stock(folder))]
    assert errors[0] <= 1.5 * errors[1]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5", "gemma4_text"])
def test_merged_linears_take_fewer_calls(source, converted, monkeypatch, kind):
    calls, linear = [], kernels.reference.linear
    model = load(converted(source(kind)))[0]
    monkeypatch.setattr(kernels.backend(), "linear", lambda *a: calls.append(1) or linear(*a))
    model(TOKENS)
    extra = 2 * len(model.layers) + 1 if kind == "gemma4_text" else 0  # its per-layer inputs
    assert len(calls) == 4 * len(model.layers) + 1 + extra


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0),
        dict(rope_type="yarn", factor=4.0),
        dict(rope_type="linear", factor=2.0),
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope(source, rope):
    rope = rope | dict(rope_theta=500.0, original_max_position_embeddings=32)
    folder = source(rope_parameters=rope)
    wanted = Checkpoint.open(folder).plain_model()(TOKENS)
    assert_close(cached_logits(load(folder)[0]), wanted, 1e-4)
    assert distance(wanted, load(source())[0](TOKENS)) > 0.01


@pytest.mark.parametrize(("name", "other"), [("gelu", "gelu_new"), ("gelu_new", "gelu")])
def test_the_gelu_is_the_one_that_the_config_names(source, name, other):
    model = load(source("gpt2", activation_function=name))[0]
    activation = program_of(model).layers[0].instructions[-1].op.projection.before
    assert activation.function == {"gelu": "gelu", "gelu_new": "gelu_tanh"}[name]
    assert (
        distance(model(TOKENS), load(source("gpt2", activation_function=other))[0](TOKENS)) > 1e-5
    )


@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_replaced_weight_is_used(source, kind):
    model, plain = load(source(kind))[0], Checkpoint.open(source(kind)).plain_model()
    before = cached_logits(model)
    for each in model, plain:
        block = each.layers[1]
        for layer in block.self_attn.k_proj, block.mlp.up_proj:
            layer.weight = -layer.weight
    assert_close(cached_logits(model), plain(TOKENS), 1e-4)
    assert distance(before, plain(TOKENS)) > 0.01


def test_copies_of_a_cache_do_not_disturb_each_other(source):
    model = load(source())[0]
    first, second = TOKENS[:1], mx.concatenate([TOKENS[:1, :14], TOKENS[1:, 14:]], axis=1)
    cache = make_prompt_cache(model)
    for piece in first[:, :12], first[:, 12:13], first[:, 13:14]:
        model(piece, cache=cache)
    fork, steps = copy.deepcopy(cache), [[], []]
    for i in range(14, 20):
        steps[0].append(model(first[:, i : i + 1], cache=cache))
        steps[1].append(model(second[:, i : i + 1], cache=fork))
    saved = copy.deepcopy(cache)
    trim_prompt_cache(cache, 4)
    for i in range(3):
        model(second[:, 20 + i : 21 + i], cache=cache)
    steps[0].append(model(first[:, 20:21], cache=saved))
    assert_close(mx.concatenate(steps[0], axis=1), model(first)[:, 14:21], 1e-4)
    assert_close(mx.concatenate(steps[1], axis=1), model(second)[:, 14:20], 1e-4)


def test_decoding_past_the_first_growth_of_the_cache(source):
    model, tokens = load(source())[0], mx.tile(TOKENS, (1, 11))
    assert_close(cached_logits(model, tokens, 250), model(tokens), 1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_moe"])
def test_a_batch_of_unequal_prompts_matches_one_at_a_time(source, converted, kind):
    model, tokenizer = load(converted(source(kind)))
    prompts = [tokenizer.encode(text) for text in ("Light falls on wide", "the")]
    together = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=6).texts
    alone = [mlx_lm.generate(model, tokenizer, prompt, max_tokens=6) for prompt in prompts]
    assert [text.strip() for text in together] == [text.strip() for text in alone]


@pytest.mark.skipif(not kernels.on_cpu(), reason="NumPy sees only a CPU's addresses")
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe"])
def test_a_program_holds_no_second_copy_of_a_matrix(source, converted, kind):
    model = Checkpoint.open(converted(source(kind))).model()
    stored = [np.asarray(x) for _, x in tree_flatten(model.parameters()) if x.dtype == mx.uint32]
    used = [op for layer in program_of(model).layers for op, _ in layer.instructions]
    codes = [op.projection.matrix.weight for op in used if isinstance(op, ops.Linear)]
    codes = [np.asarray(x) for x in codes if x.dtype == mx.uint32]
    assert codes and all(any(np.shares_memory(x, y) for y in stored) for x in codes)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe"])
def test_a_dropped_model_frees_its_memory(source, converted, kind):
    folder, sizes = converted(source(kind)), []
    for _ in range(20):
        model = Checkpoint.open(folder).model()
        mx.eval(cached_logits(model, TOKENS[:1], 21))
        held, loaded = weakref.ref(model), mx.get_active_memory()
        del model
        gc.collect()
        mx.synchronize()
        sizes.append(mx.get_active_memory())
        assert held() is None
    assert sizes[-1] <= sizes[1] + 4096
    assert loaded - sizes[-1] > 0.8 * (folder / "model.safetensors").stat().st_size
