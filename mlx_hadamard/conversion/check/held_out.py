"""Compares models with the source on the text that calibration did not see."""

import mlx.core as mx
import numpy as np

from ... import kernels
from ...checkpoint.streaming import Streamed
from ...evaluate.scoring import score
from ...progress import Progress
from ..source.opening import Source


def windows_at_once(source: Source, length: int) -> int:
    """Each pass reads all the weights, so it takes as many as have logits of the head's size."""
    row = source.layout.width * source.dtype.size
    return max(row // (kernels.compute_dtype(source.dtype).size * max(length - 1, 1)), 1)


class _ReadAhead:
    """Stands in for a model that is asked for `inputs` in turn, and runs `count` at once."""

    def __init__(self, model: Streamed, inputs: np.ndarray, count: int) -> None:
        self._model, self._inputs, self._count = model, inputs.tolist(), count
        self._logits: dict[int, mx.array] = {}

    def __call__(self, tokens: mx.array, cache: None = None) -> mx.array:
        index = self._inputs.index(tokens[0].tolist())
        if index not in self._logits:
            self._logits.clear()
            logits = self._model(mx.array(self._inputs[index : index + self._count]))
            self._logits.update(enumerate(mx.split(logits, len(logits)), index))
        return self._logits[index]


class HeldOut:
    """If one pass takes all the windows, the source is read only for the first comparison."""

    def __init__(self, source: Source, windows: np.ndarray) -> None:
        self.windows, self._count = windows, windows_at_once(source, windows.shape[1])
        self._original = self._ahead(Streamed(source.checkpoint, source.layout.decoder_layers))

    def _ahead(self, model: Streamed) -> _ReadAhead:
        return _ReadAhead(model, self.windows[:, :-1], self._count)

    def closeness(self, model: Streamed, progress: Progress) -> tuple[float, float]:
        """The KL from the source, and the share of tokens at which both would choose the same."""
        found = score(self._ahead(model), self.windows, self._original, progress)
        assert found.kl is not None and found.top1_agreement is not None
        return found.kl, found.top1_agreement
