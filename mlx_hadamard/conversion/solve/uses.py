"""Tells a codec what calibration has found out about a matrix."""

import numpy as np

from ...models.layers import EMBEDDINGS
from ...quant.codecs.protocol import Use
from ..calibrate.layerwise import Stage
from ..calibrate.sensitivity import Sensitivity
from ..job import Job

_PRIOR_SHARE, _PRIOR_OFFSET = 0.2, 1000
_PREDICTED_SHARE = 0.5


def token_frequencies(counts: np.ndarray, predicted: np.ndarray | None = None) -> np.ndarray:
    """How often each token may occur in other text.

    Most of a vocabulary is never seen. The model's own predictions rank those tokens, and so does
    their order, because tokenizers number their frequent tokens first.
    """
    seen, prior = counts / counts.sum(), 1 / (np.arange(len(counts)) + _PRIOR_OFFSET)
    if predicted is not None:
        seen = (1 - _PREDICTED_SHARE) * seen + _PREDICTED_SHARE * predicted
    return (1 - _PRIOR_SHARE) * seen + _PRIOR_SHARE * prior / prior.sum()


def use_of(stage: Stage, path: str, job: Job, sensitivity: Sensitivity) -> Use:
    module, shape = stage.modules[path], stage.weights[f"{path}.weight"].shape
    looked_up, called = isinstance(module, EMBEDDINGS), any(path in group for group in stage.inputs)
    by_token = not stage.path and shape[:-1] == stage.token_counts.shape
    predicted = sensitivity.predictions.get("")
    return Use(
        shape,
        effort=job.calibration.effort,
        seed=job.target.seed,
        looked_up=looked_up,
        # A layer that is never called may have its weight read directly.
        foreign=path not in job.source.layout.shapes or not (looked_up or called),
        frequencies=token_frequencies(stage.token_counts, predicted) if by_token else None,
        gradients=None if by_token else sensitivity.channels.get(path),
    )
