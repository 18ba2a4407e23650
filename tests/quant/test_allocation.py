import itertools

import numpy as np
import pytest

from mlx_hadamard.quant import allocation


def problem(seed):
    rng = np.random.default_rng(seed)
    options = [[(int(8 * rng.integers(1, 200)), rng.random()) for _ in range(4)] for _ in range(5)]
    return options, sum(min(item)[0] for item in options) + int(rng.integers(0, 3000))


def totals(chosen):
    return sum(size for size, _ in chosen), sum(error for _, error in chosen)


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_the_best_of_all_that_fit(seed):
    options, budget = problem(seed)
    size, error = totals(
        [item[i] for item, i in zip(options, allocation.choose(options, budget), strict=True)]
    )
    best = min(e for n, e in map(totals, itertools.product(*options)) if n <= budget)
    assert size <= budget and error == pytest.approx(best)


@pytest.mark.parametrize("seed", range(20))
def test_coarse_buckets_never_go_over(seed, monkeypatch):
    monkeypatch.setattr(allocation, "_BUCKETS", 7)
    options, budget = problem(seed)
    chosen = allocation.choose(options, budget)
    assert totals([item[i] for item, i in zip(options, chosen, strict=True)])[0] <= budget
