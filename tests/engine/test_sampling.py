import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils

from mlx_hadamard.engine.sampling import Penalty, Sampler, Sampling
from support.oracle import log_softmax

LOGITS = mx.array([1.0, 3.0, -1.0, 2.6, 0.0, 2.0, 1.5, -0.5])


@pytest.mark.parametrize(
    ("settings", "by_mlx_lm"),
    [
        ({"top_k": 1000}, lambda x: x),
        ({"top_k": 3}, lambda x: sample_utils.apply_top_k(x, 3)),
        ({"top_p": 0.85}, lambda x: sample_utils.apply_top_p(x, 0.85)),
        ({"min_p": 0.5}, lambda x: sample_utils.apply_min_p(x, 0.5)),
        ({"xtc_probability": 1.0}, lambda x: sample_utils.apply_xtc(x, 1.0, 0.1, [])),
    ],
)
def test_tokens_are_as_frequent_as_mlx_lms_filters_make_them(settings, by_mlx_lm):
    wanted = np.exp(log_softmax(by_mlx_lm((LOGITS - mx.logsumexp(LOGITS))[None])[0] / 2))
    sampler, count = Sampler(Sampling(temp=2, seed=0, **settings)), 300
    tokens = mx.concatenate([sampler.choose(LOGITS, [0] * n, []).token for n in range(count)])
    shares = np.bincount(np.array(tokens), minlength=LOGITS.size) / count
    assert np.all(np.abs(shares - wanted) <= 4 * np.sqrt(wanted * (1 - wanted) / count))


def test_penalties_count_their_own_stretch_of_known_and_coming_tokens():
    penalties = dict(repetition=Penalty(2, 2), presence=Penalty(0.5, 3), frequency=Penalty(0.1, 0))
    sampler = Sampler(Sampling(logit_bias={4: 0.25}, logprobs=8, **penalties))
    choice = sampler.choose(LOGITS, [1, 1, 5, 2], [mx.array([3], mx.uint32)])
    wanted = [1, 3 - 0.2, -1 * 2 - 0.6, 2.6 / 2 - 0.6, 0.25, 2 - 0.6, 1.5, -0.5]
    tokens, logprobs = map(np.array, choice.alternatives)
    assert logprobs == pytest.approx(log_softmax(mx.array(wanted))[tokens], abs=1e-5)
