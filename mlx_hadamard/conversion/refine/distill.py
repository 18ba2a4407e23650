"""Trains a quantized model's scales, biases and norms to give the original's probabilities.

Training only these is from "EfficientQAT" (Chen et al., 2024), and is mlx-lm's DWQ.
"""

import time
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from ... import kernels
from ...checkpoint.building import Weights
from ...models.hooks import borrowed
from ..forecast.resources import recycling_activations
from ..job import Job
from ..journal import Journal
from .trainable import Trainable

# Adam's noise adds up like a random walk. This is how far, in rounding steps, it may wander.
_REACH = 0.02
# Part of the way that was learnt is noise, and its cost falls with the square of the share taken.
_SHARES = (1.0, 0.5, 0.25)
_ENTRY, _SAVE_EVERY_SECONDS = "distillation", 30


def distill(
    job: Job,
    original: Callable[[mx.array], mx.array],
    model: nn.Module,
    *,
    windows: np.ndarray,
    stored: dict[str, mx.Dtype],
    journal: Journal,
) -> list[Weights]:
    """One step for each window. Returns candidates for the tensors, in their `stored` dtypes.

    If MLX cannot differentiate `model`, it raises an error that `kernels.lacks_gradient` knows.
    """
    trainable, steps = Trainable(model, stored.keys()), len(windows)
    rate = mlx.optimizers.linear_schedule(_REACH / max(steps, 36) ** 0.5, 0.0, steps)
    adam = mlx.optimizers.Adam(rate, [0.8, 0.99], eps=1e-12, bias_correction=True)
    offsets, done = trainable.zeros(), journal.read(_ENTRY) or 0
    if done:
        offsets, state = tree_unflatten(list(journal.tensors(_ENTRY).items()))
        adam.state = state

    def loss(offsets: list[mx.array], tokens: mx.array, wanted: mx.array) -> mx.array:
        trainable.put(trainable.tensors(offsets))
        return kernels.divergence(wanted, model(tokens)[0])[0].mean()

    due = time.monotonic() + _SAVE_EVERY_SECONDS
    with recycling_activations(), borrowed(model):
        model.train()
        for step in range(done, steps):
            job.progress("Distilling", step, steps)
            tokens = mx.array(windows[step, None])
            wanted = original(tokens)[0]
            with kernels.differentiating(ranges=True):
                gradients = mx.grad(loss)(offsets, tokens, wanted)
            offsets = adam.apply_gradients({"x": gradients}, {"x": offsets})["x"]
            mx.eval(offsets, adam.state)
            if (now := time.monotonic()) >= due or step + 1 == steps:
                journal.save(_ENTRY, step + 1, dict(tree_flatten([offsets, adam.state])))
                took = time.monotonic() - now  # a large model's state is gigabytes
                due = now + max(_SAVE_EVERY_SECONDS, 10 * took)
    job.progress("Distilling", steps, steps)
    return [trainable.tensors([share * x for x in offsets], stored) for share in _SHARES]
