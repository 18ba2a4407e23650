import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta

from mlx_hadamard import load
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.kernels import DeltaRule, Norm, token_ops
from mlx_hadamard.kernels.delta_rule import chunked_delta_rule
from support.oracle import assert_close, normal

BATCH, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE = 2, 2, 4, 16, 8


def inputs(length, by_channel=False, repeated=False):
    rng = np.random.default_rng(length)
    q, k = rng.standard_normal((2, BATCH, length, KEY_HEADS, KEY_SIZE))
    k = np.repeat(k[:, :1], length, axis=1) if repeated else k
    g, beta = rng.random((BATCH, length, HEADS, KEY_SIZE)), rng.random((BATCH, length, HEADS))
    g = g ** np.array([0.001, 0.1, 1, 8])[:, None]  # heads that forget next to nothing, or all
    v = rng.standard_normal((BATCH, length, HEADS, VALUE_SIZE))
    state = rng.standard_normal((BATCH, HEADS, VALUE_SIZE, KEY_SIZE))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    return [q, k, v, g if by_channel else g[..., 0], beta**0.01 if repeated else beta, state]


def by_token(q, k, v, g, beta, state, mask=None):
    """The rule as the paper states it, in float64."""
    q, k = (np.repeat(x, HEADS // KEY_HEADS, axis=2) for x in (q, k))
    g, outputs = g.reshape(*beta.shape, 1, -1), []
    for t in range(q.shape[1]):
        decayed = state * g[:, t]
        missing = v[:, t] - np.einsum("bhvk,bhk->bhv", decayed, k[:, t])
        written = decayed + np.einsum("bh,bhv,bhk->bhvk", beta[:, t], missing, k[:, t])
        state = written if mask is None else np.where(mask[:, t, None, None, None], written, state)
        outputs.append(np.einsum("bhvk,bhk->bhv", state, q[:, t]))
    return np.stack(outputs, axis=1), state


def in_mlx(arrays):
    return [mx.array(x.astype(np.float32)) for x in arrays]


@pytest.mark.parametrize("length", [1, 2, 63, 64, 150])
@pytest.mark.parametrize("kind", [{}, {"by_channel": True}, {"repeated": True}], ids=str)
def test_chunks_give_what_the_recurrence_gives(length, kind):
    given = inputs(length, **kind)
    for found, exact in zip(chunked_delta_rule(*in_mlx(given)), by_token(*given), strict=True):
        assert np.abs(np.array(found) - exact).max() < 1e-4 * np.abs(exact).max()


def test_padding_leaves_the_state_alone():
    given, mask = inputs(70), np.arange(70) >= np.array([[0], [66]])
    (y, state), exact = chunked_delta_rule(*in_mlx(given), mx.array(mask)), by_token(*given, mask)
    assert np.array(y)[mask] == pytest.approx(exact[0][mask], abs=1e-4)
    assert np.array(state) == pytest.approx(exact[1], abs=1e-4)


@pytest.mark.parametrize("by_channel", [False, True])
def test_gradients_are_the_recurrences(by_channel):
    given, rng = inputs(75, by_channel), np.random.default_rng(0)
    weights = [rng.standard_normal(x.shape) for x in by_token(*given)]
    _, gradients = mx.vjp(chunked_delta_rule, in_mlx(given), in_mlx(weights))

    def loss(index, change):
        moved = [x + change * (at == index) if at == index else x for at, x in enumerate(given)]
        return sum((y * w).sum() for y, w in zip(by_token(*moved), weights, strict=True))

    for index, gradient in enumerate(gradients):
        step = 1e-6 * given[index] * rng.standard_normal(given[index].shape)
        terms, exact = np.array(gradient) * step, (loss(index, step) - loss(index, -step)) / 2
        assert abs(terms.sum() - exact) < 1e-4 * np.linalg.norm(terms)


def test_a_loaded_model_loops_over_no_prompt_and_other_models_are_left_alone(source, monkeypatch):
    tokens, steps, step = mx.arange(4, 74)[None], [], gated_delta._gated_delta_step_ops
    model = load(source("qwen3_5"))[0].train()  # which leaves out Metal's kernel
    monkeypatch.setattr(
        gated_delta, "_gated_delta_step_ops", lambda *x: steps.append(1) or step(*x)
    )
    found = model(tokens)
    assert not steps
    assert_close(found, Checkpoint.open(source("qwen3_5")).plain_model().train()(tokens), 1e-4)
    assert len(steps) >= 70


@pytest.mark.parametrize(("length", "apart"), [(9, False), (35, True)])
def test_cudas_scan_gives_what_the_chunks_give(on_cuda, length, apart):
    channels, dtype = 2 * 2 * 32 + 4 * 64, mx.float16
    rule = DeltaRule(
        taps=normal(channels, 4, 1), log_rates=normal(4) - 2, step_biases=normal(4, seed=1),
        key_heads=2, key_size=32, norm=Norm(normal(64), 1e-6),
    )  # fmt: skip
    whole = normal(2, length, channels + 4 * 66, dtype=dtype)
    projected = mx.split(whole, [-8, -4], axis=2) if apart else [whole]
    given = normal(2, 3, channels, dtype=dtype), normal(2, 4, 64, 32), *projected
    wanted = token_ops.delta_rule(rule, *(x.astype(mx.float32) for x in given))
    for found, exact in zip(on_cuda.delta_rule(rule, *given), wanted, strict=True):
        assert_close(found, exact, 2e-3)
