import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import kernels
from mlx_hadamard.kernels import Drawing, drawing
from support.oracle import log_softmax, normal, wide


@pytest.fixture(params=["reference", "tuned"])
def draw(request):
    if request.param == "reference":
        return drawing.draw
    if kernels.on_cuda():
        return kernels.draw  # its kernel takes only the likeliest token
    return getattr(kernels.backend(), "draw", None) or pytest.skip("this back end has no draw")


def by_sorting(logits, how, seed):
    x = log_softmax(logits)
    order = np.argsort(-x, kind="stable")
    shares = np.exp(x[order])
    kept = (np.cumsum(shares) - shares < how.top_p) | (how.top_p == 1)
    order = order[kept & (shares >= how.min_p * shares[0])][: how.top_k or None]
    noise = wide(mx.random.gumbel(x.shape, key=mx.random.key(seed)))
    return order[np.argmax(x[order] / how.temperature + noise[order])]


@pytest.mark.parametrize(
    "how",
    [
        Drawing(0.7),
        Drawing(1e6),
        Drawing(1e-6),
        Drawing(3, top_p=0.9),
        Drawing(3, top_p=1e-9),
        Drawing(3, min_p=0.05),
        Drawing(9, top_k=20),
        Drawing(9, top_k=1),
        Drawing(9, top_k=2**70),
        Drawing(9, top_p=0.5, min_p=0.01, top_k=7),
    ],
)
def test_the_token_is_that_of_a_full_sort(draw, how):
    for seed in range(36):
        size, spread = (1, 2, 7, 1000, 3001, 1001)[seed % 6], (0.01, 3, 40)[seed // 6 % 3]
        logits = spread * normal(size, seed=seed) + 900 * (spread > 3)
        if seed >= 18 and size > 2:  # as a grammar does
            logits = mx.where(mx.arange(size) % (size // 3), -mx.inf, logits)
        token, top = draw(logits, how, key := seed * 0x9E3779B97F4A7C15 % 2**64)
        assert (token.tolist(), top.item()) == ([by_sorting(logits, how, key)], wide(logits).max())


def test_among_equal_logits_top_k_keeps_so_many_and_top_p_all(draw):
    logits = mx.array([0.0, 1, 1, 1, 1, 0])
    for how, count in (Drawing(1, top_k=2), 2), (Drawing(1, top_p=0.3), 4), (Drawing(), 1):
        tokens = {draw(logits, how, seed)[0].item() for seed in range(60)}
        assert len(tokens) == count and tokens <= {1, 2, 3, 4}


@pytest.mark.parametrize("how", [Drawing(), Drawing(1, top_p=0.9)])
@pytest.mark.parametrize("row", [[1, np.nan, 2], [1, np.inf, 2], [-np.inf] * 3])
def test_logits_that_are_not_finite_show_in_the_score(draw, how, row):
    token, top = draw(mx.array(row * 20, mx.float32), how, 0)
    assert not np.isfinite(top.item()) and 0 <= token.item() < 60


def test_two_close_models_mostly_draw_one_token_from_one_seed(draw):
    ours, how = 3 * normal(5001), Drawing(1)
    draft = ours + 0.3 * normal(5001, seed=1)
    apart = np.abs(np.exp(log_softmax(ours)) - np.exp(log_softmax(draft))).sum() / 2
    same = [draw(ours, how, n)[0].item() == draw(draft, how, n)[0].item() for n in range(300)]
    assert np.mean(same) > (1 - apart) / (1 + apart) - 0.05  # the least that such noise gives


@pytest.mark.parametrize("count", [5, 33_003])
def test_cudas_greedy_choice_is_the_first_largest_and_shows_a_nan(on_cuda, count):
    logits = -mx.abs(mx.random.normal((count,), key=mx.random.key(0))).astype(mx.bfloat16) - 1
    for at, value in (count - 2, -0.0), (count - 1, 0.0), (1, 0.0), (3, mx.nan):
        logits[at] = value
        token, top = on_cuda.draw(logits, Drawing(), 0)
        values = np.array(logits.astype(mx.float32))
        assert token.tolist() == [values.argmax()]
        np.testing.assert_array_equal(top.item(), values.max())
