"""How much the model's output depends on each layer's, token by token, from gradients.

To second order, an error e in a layer's output costs the KL ½ (g·e)². Here g is the gradient of
the log-likelihood at that output, with tokens drawn from the model itself. The rounding errors of
different rows are independent, and each is as large as its row. So a token's error costs ½ |e|²
times its *price*: the mean of g², with each row weighted by its energy.

Tokens must not be averaged apart from their errors: a window's first token has the largest
gradient at the values, and by far the smallest input.

The Fisher information as a measure of rounding's cost is from "BRECQ" (Li et al., 2021).
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from ...checkpoint.building import Weights
from ...quant.covariance import Covariance
from ...ranks import Ranks
from ..journal import Journal

_BY_TOKEN, _SUMMED = ("outputs", "lookups"), ("channels", "picks", "predictions")
_CAPPED_SHARE = 0.001  # of the tokens
_PLAIN_SHARE = 0.25  # of a Hessian, in which all tokens count alike
_PRIOR_PICKS = 2048  # an expert's rows count as alike, as if so many tokens had shown that


def capped(by_token: np.ndarray) -> np.ndarray:
    """A token that is about to become an attention sink can outweigh thousands of others, in the
    second order. Its real cost is far less."""
    return np.minimum(by_token, np.quantile(by_token, 1 - _CAPPED_SHARE))


@dataclass(frozen=True)
class Sensitivity:
    """Of one stage, by the path of each layer. All are empty if gradients were not taken."""

    tokens: int = 0
    # Prices, (windows, length). Experts have one for all the tokens of a window.
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    lookups: dict[str, np.ndarray] = field(default_factory=dict)  # the same, at an embedding's rows
    channels: dict[str, np.ndarray] = field(default_factory=dict)  # Σ g², by expert and output
    picks: dict[str, np.ndarray] = field(default_factory=dict)  # the tokens of each expert
    # Under an empty path: the sum of the probabilities that the model gives each token.
    predictions: dict[str, np.ndarray] = field(default_factory=dict)
    products: dict[str, mx.array] = field(default_factory=dict)  # Σ g gᵀ, for each slab of rows

    def followed_by(self, later: "Sensitivity") -> "Sensitivity":
        """On the windows of both. A layer that only one of them reached is left out."""
        parts: dict[str, Any] = {}
        for kind in *_BY_TOKEN, *_SUMMED, "products":
            own, other = getattr(self, kind), getattr(later, kind)
            pairs = {path: (x, other[path]) for path, x in own.items() if path in other}.items()
            by_token = kind in _BY_TOKEN
            parts[kind] = {p: np.concatenate(x) if by_token else x[0] + x[1] for p, x in pairs}
        return Sensitivity(self.tokens + later.tokens, **parts)

    def token_weights(self, paths: Collection[str], shape: tuple[int, ...]) -> np.ndarray | None:
        """How much each token counts in the Hessian of these layers' input. The mean is 1.

        `shape` is that of the windows. In those that were not differentiated, each counts once.
        """
        prices = [capped(self.outputs[path]) for path in paths if path in self.products]
        if not (prices := [x / x.mean() for x in prices if x.mean() > 0]):
            return None
        weights = np.ones(shape, np.float32)
        known = np.mean(prices, axis=0)[: shape[0], : shape[1]]
        weights[: len(known)] = _PLAIN_SHARE + (1 - _PLAIN_SHARE) * known
        return weights

    def row_gradients(self, path: str) -> np.ndarray | None:
        """The mean of g² for each row, up to a factor for each matrix."""
        if path not in self.channels:
            return None
        if path not in self.picks:
            return self.channels[path].astype(np.float64)
        sums, picks = self.channels[path].astype(np.float64), self.picks[path][:, None]
        own = sums / np.maximum(sums.mean(axis=1, keepdims=True), 1e-300)
        return ((picks * own + _PRIOR_PICKS) / (picks + _PRIOR_PICKS)).ravel()

    def covariance(self, path: str) -> Covariance | None:
        sums = self.products.get(path)
        return None if sums is None else Covariance.estimated(sums, self.tokens)

    def save(self, journal: Journal, entry: str) -> None:
        tensors: Weights = {f"products {path}": x for path, x in self.products.items()}
        for kind in *_BY_TOKEN, *_SUMMED:
            tensors |= {f"{kind} {path}": mx.array(x) for path, x in getattr(self, kind).items()}
        shapes = {name: x.shape for name, x in sorted(tensors.items())}
        journal.save(entry, {"tokens": self.tokens, "shapes": shapes}, tensors)

    @classmethod
    def load(cls, journal: Journal, entry: str, ranks: Ranks) -> "Sensitivity":
        """What rank 0 saved, on all of `ranks`."""
        if (metadata := ranks.from_first(journal.read(entry))) is None:
            return cls()
        found, saved = cls(metadata["tokens"]), journal.tensors(entry) if ranks.rank == 0 else {}
        for name, shape in metadata["shapes"].items():
            kind, _, path = name.partition(" ")
            nothing = mx.zeros(0, mx.bfloat16 if kind == "products" else mx.float32)
            x = ranks.joined(saved.get(name, nothing).flatten()).reshape(shape)
            getattr(found, kind)[path] = x if kind == "products" else np.array(x)
        return found
