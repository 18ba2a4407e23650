"""Looks inside a model and its original: each decoder layer's error, and each input's outliers."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from .. import kernels
from ..checkpoint.loading import Checkpoint
from ..model_file.model import CONFIG_KEY
from ..models.acceleration import accelerate
from ..models.hooks import Hook, hooked
from ..models.layers import EXPERTS, LINEARS, rotation_of


@dataclass(frozen=True)
class LayerProbe:
    """Errors are relative, in the norm. An outlier is the mean over tokens of max|x| / rms(x),
    at that linear layer within it where that is largest."""

    own_error: float  # in what the decoder layer adds, given the original's input
    total_error: float  # in the residual stream after it
    outlier_before: float
    outlier_after: float


def _rows(x: Any) -> np.ndarray:
    """A hidden state without the first token, whose huge values would hide the rest."""
    hidden = x if isinstance(x, mx.array) else x[0]
    return np.array(hidden[:, 1:].astype(mx.float32)).reshape(-1, hidden.shape[-1])


def _outlier(x: mx.array) -> float:
    rows = np.array(x.astype(mx.float32)).reshape(-1, x.shape[-1])
    return float(np.mean(np.abs(rows).max(axis=1) / np.sqrt(np.square(rows).mean(axis=1) + 1e-30)))


class _Trace:
    """One pass through a model. With `inputs`, each decoder layer reads those instead."""

    def __init__(
        self, checkpoint: Checkpoint, tokens: np.ndarray, inputs: list[mx.array] | None = None
    ) -> None:
        self._given = inputs
        self.inputs: list[mx.array] = []
        self.outputs: list[np.ndarray] = []
        self.outliers: list[float] = []
        model = accelerate(checkpoint.plain_model(), checkpoint.config, lazy=True)
        hooks: list[tuple[nn.Module, Hook]] = [(each, self._watch_layer) for each in model.layers]
        for module in (module for layer in model.layers for module in layer.modules()):
            if isinstance(module, LINEARS + EXPERTS):
                hooks.append((module, self._watch_linear(module)))
        with hooked(hooks):
            model(mx.array(tokens[None]))

    def _watch_layer(self, call: Hook, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        if self._given is not None:
            x = self._given[len(self.inputs)].astype(x.dtype)
        self.inputs.append(x)
        self.outliers.append(0.0)
        result = call(x, *args, **kwargs)
        self.outputs.append(_rows(result))
        return result

    def _watch_linear(self, layer: nn.Module) -> Hook:
        rotation = rotation_of(layer)

        def hook(call: Hook, x: mx.array, *args: Any, **kwargs: Any) -> Any:
            seen = _outlier(kernels.transform(x, None, rotation))
            self.outliers[-1] = max(self.outliers[-1], seen)
            return call(x, *args, **kwargs)

        return hook


def _basis(original: _Trace, other: _Trace) -> np.ndarray:
    """The orthogonal matrix that best takes one residual stream to the other, at all depths."""
    pairs = zip(original.outputs, other.outputs, strict=True)
    overlap = sum(a.T @ b / (np.square(a).sum() + 1e-30) for a, b in pairs)
    left, _, right = np.linalg.svd(np.asarray(overlap))
    return left @ right


def _relative(found: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.linalg.norm(found - wanted) / (np.linalg.norm(wanted) + 1e-30))


def probe(model: Checkpoint, reference: Checkpoint, tokens: np.ndarray) -> list[LayerProbe]:
    """Nothing, if the two have different depths or widths."""
    original, free = _Trace(reference, tokens), _Trace(model, tokens)
    if [x.shape for x in original.outputs] != [x.shape for x in free.outputs]:
        return []
    inputs, outputs = original.inputs, original.outputs
    if model.config.get(CONFIG_KEY, {}).get("rotation") == "fused":
        basis = _basis(original, free)
        inputs, outputs = [x @ mx.array(basis) for x in inputs], [y @ basis for y in outputs]
    forced = _Trace(model, tokens, inputs)
    return [
        LayerProbe(
            _relative(forced.outputs[i] - _rows(x), y - _rows(x)),
            _relative(free.outputs[i], y),
            original.outliers[i],
            free.outliers[i],
        )
        for i, (x, y) in enumerate(zip(inputs, outputs, strict=True))
    ]
