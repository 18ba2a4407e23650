"""The interpreter against values recorded from transformers, and the lowerings against it."""

import functools
import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache, make_prompt_cache

from mlx_hadamard import backends, kernels, load
from mlx_hadamard.backends import graphs
from mlx_hadamard.cache.packed import RotatedKVCache
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.models.acceleration import accelerate
from mlx_hadamard.models.compiling import program_of
from mlx_hadamard.program import interpreter
from support import seeded
from support.oracle import assert_close
from support.recorded.sources import LONG_TOKENS, PROGRAMS_RECORD, log_probabilities

RECORDED = json.loads(PROGRAMS_RECORD.read_text())
TOKENS = mx.array(LONG_TOKENS)
ORDERS = (1, 5, 1, 70, 1, 1), (70, 1, 1, 5, 1, 1)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def make(name):
        return load(seeded.write_program(tmp_path_factory.mktemp("in") / "tiny", name))[0]

    return make


def own(model, rows):
    """Dense, sliding or recurrent, as each layer is."""
    return make_prompt_cache(model)


def merged(model, rows):
    return [layer.merge([layer] * rows) for layer in own(model, rows)]


def packed(model, rows):
    return [RotatedKVCache(8, 8) if type(x) is KVCache else x for x in own(model, rows)]


def in_steps(model, rows, cache, steps, through=interpreter.run_layers):
    program, pieces = program_of(model), mx.split(TOKENS[:rows], np.cumsum(steps[:-1]).tolist(), 1)
    hidden = [interpreter.hidden_states(program, x, cache, None, through) for x in pieces]
    head = program.head
    return interpreter.capped(head, head.product(head.norm(mx.concatenate(hidden, axis=1))))


@pytest.mark.parametrize("name", seeded.PROGRAMS)
def test_the_interpreter_computes_what_transformers_does(model_of, name):
    model = model_of(name)
    ways = [(None, (79,)), *((kind, steps) for kind in (own, merged) for steps in ORDERS)]
    for rows in 1, 3:
        for kind, steps in ways:
            logits = in_steps(model, rows, kind and kind(model, rows), steps)
            found = log_probabilities(np.array(logits), LONG_TOKENS)
            np.testing.assert_allclose(found, RECORDED[name][: len(found)], atol=1e-3)
    logits = in_steps(model, 3, packed(model, 3), ORDERS[1])
    errors = np.abs(log_probabilities(np.array(logits), LONG_TOKENS) - RECORDED[name])
    assert errors.reshape(3, -1)[:, 70:].mean() < 0.05


def through_graphs(calls, x):
    """Metal's lowering, whatever the device."""
    if x.shape[1] > kernels.MOST_STEP_TOKENS or not all(map(backends._lowers, calls)):
        return interpreter.run_layers(calls, x)
    with kernels.reference_only():  # the CPU's kernels cannot be traced
        return graphs.run_layers(calls, x)


@pytest.mark.parametrize("lowering", [backends.run_layers, through_graphs], ids=["own", "graphs"])
@pytest.mark.parametrize("name", seeded.PROGRAMS)
def test_a_lowering_computes_what_the_interpreter_does(model_of, name, lowering):
    model = model_of(name)
    for rows in 1, 3:
        for kind in own, merged, packed:
            found, wanted = (
                in_steps(model, rows, kind(model, rows), ORDERS[0], through)
                for through in (lowering, interpreter.run_layers)
            )
            assert_close(found, wanted, 5e-3 if kind is packed else 1e-4)


def test_hidden_states_are_those_of_the_modules(model_of):
    model = model_of("qwen3")
    hidden = interpreter.hidden_states(program_of(model), TOKENS)
    assert_close(model.model.norm(hidden), model.model(TOKENS), 1e-4)


def test_embeddings_may_stand_for_the_tokens(model_of):
    model = model_of("gemma3_text")
    embeddings = model.model.embed_tokens(TOKENS)
    assert_close(model(0 * TOKENS, input_embeddings=embeddings), model(TOKENS), 1e-6)


def test_a_gradient_passes_through_a_program(model_of):
    model = model_of("qwen3_5_moe")
    text, x = model.language_model, model.language_model.model.embed_tokens(TOKENS[:1, :40])
    ours = mx.grad(lambda x: model(TOKENS[:1, :40], input_embeddings=x)[..., 7].sum())(x)
    theirs = mx.grad(lambda x: text.lm_head(text.model.train()(None, None, x))[..., 7].sum())(x)
    assert_close(ours, theirs, 1e-3)


@pytest.mark.parametrize("kind", ["deepseek_v3", "gemma4_text", "gpt_oss", "qwen3_moe"])
def test_a_model_that_is_converted_computes_as_stock_and_leaves_stock_alone(source, kind):
    checkpoint = Checkpoint.open(source(kind))
    plain = checkpoint.plain_model()
    kinds = [type(x) for x in plain.modules()]
    lazy = accelerate(checkpoint.plain_model(), checkpoint.config, lazy=True)
    assert_close(lazy(TOKENS), plain(TOKENS), 1e-4)
    assert kinds == [type(x) for x in plain.modules()]
