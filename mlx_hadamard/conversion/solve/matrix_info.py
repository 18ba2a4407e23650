"""Tells a codec what calibration has found out about a matrix."""

import numpy as np

from ...models.families import family_of
from ...models.layers import EMBEDDINGS
from ...quant.codecs.protocol import MatrixInfo
from ...rotate.values import evened_by_value_head
from ..calibrate.layerwise import Stage
from ..job import Job
from ..rotation.attention import described_values

_PRIOR_SHARE, _PRIOR_OFFSET = 0.2, 1000
_PREDICTED_SHARE = 0.5


def token_frequencies(counts: np.ndarray, predicted: np.ndarray | None = None) -> np.ndarray:
    """How often each token may occur in other text.

    Most of a vocabulary is never seen. The model's own predictions rank those tokens, and so does
    their order, because tokenizers number their frequent tokens first.
    """
    seen, prior = counts / counts.sum(), 1 / (np.arange(len(counts)) + _PRIOR_OFFSET)
    if predicted is not None:
        seen = (1 - _PREDICTED_SHARE) * seen + _PREDICTED_SHARE * predicted / predicted.sum()
    return (1 - _PRIOR_SHARE) * seen + _PRIOR_SHARE * prior / prior.sum()


def _row_gradients(stage: Stage, path: str, job: Job) -> np.ndarray | None:
    """They were measured before the value heads took over a transform."""
    gradients = stage.sensitivity.row_gradients(path)
    fold = described_values(stage, family_of(job.source.checkpoint.config))
    if gradients is None or fold is None or path != fold.path:
        return gradients
    return evened_by_value_head(gradients, fold.heads, fold.size, fold.interleaved)


def matrix_info(stage: Stage, path: str, job: Job) -> MatrixInfo:
    module, shape = stage.modules[path], stage.weights[f"{path}.weight"].shape
    looked_up, called = isinstance(module, EMBEDDINGS), any(path in group for group in stage.inputs)
    by_token = not stage.path and shape[:-1] == stage.token_counts.shape
    predicted = stage.sensitivity.predictions.get("")
    return MatrixInfo(
        shape,
        effort=job.calibration.effort,
        seed=job.target.seed,
        looked_up=looked_up,
        # A layer that is never called may have its weight read directly.
        foreign=path not in job.source.layout.shapes or not (looked_up or called),
        frequencies=token_frequencies(stage.token_counts, predicted) if by_token else None,
        gradients=None if by_token else _row_gradients(stage, path, job),
        covariance=stage.sensitivity.covariance(path),
    )
