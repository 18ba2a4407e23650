"""Chooses among openings so that the text reaches the experts that have seen least.

A text stays in the language and the field in which it starts. So the experts that an opening
picks stand for those of the window that follows.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from ...models.acceleration import accelerate
from ...models.hooks import Hook, hooked
from ..source.opening import Source
from .backward import through_layers

_LONGEST = 24  # tokens of an opening that are looked at


def routed_counts(source: Source, texts: list[list[int]]) -> np.ndarray:
    """(texts, the experts of all layers): how often a token of the text picks each."""
    layout, model = source.layout, source.checkpoint.plain_model()
    modules = dict(accelerate(model, source.checkpoint.config, lazy=True).named_modules())
    mixtures = {
        path.rpartition(".")[0]: layout.shapes[path][0] for path in layout.experts_per_token
    }
    tokens = np.array([np.resize(text, _LONGEST) for text in texts], np.int32)
    lengths = np.minimum([len(text) for text in texts], _LONGEST)
    picked: dict[str, list[np.ndarray]] = defaultdict(list)

    def note(path: str, call: Hook, *args: Any, **kwargs: Any) -> Any:
        indices = args[1] if args[1:] else None
        if isinstance(indices, mx.array) and mx.issubdtype(indices.dtype, mx.integer):
            picked[path].append(np.array(indices).ravel())
        return call(*args, **kwargs)

    hooks = [
        (modules[path], partial(note, path)) for path in mixtures if layout.stage_of(path) != path
    ]
    with hooked(hooks):
        through_layers(model, layout, tokens, lambda *_: None)
    counts = [np.zeros((len(texts), 0))]
    for path, parts in picked.items():
        chosen = np.concatenate(parts).reshape(*tokens.shape, -1)
        own = (x[:n].ravel() for x, n in zip(chosen, lengths, strict=True))
        counts.append(np.array([np.bincount(x, minlength=mixtures[path]) for x in own]))
    return np.concatenate(counts, axis=1) / lengths[:, None]


def steered(counts: np.ndarray) -> Iterator[int]:
    """Each row in turn, and after it the one that adds most to the experts' log counts."""
    seen = np.full(counts.shape[1], counts.sum() / max(counts.size, 1))
    for usual in itertools.cycle(range(len(counts))):
        seen += counts[usual]
        best = int(np.log1p(counts / seen).sum(axis=1).argmax())
        seen += counts[best]
        yield from (usual, best)
