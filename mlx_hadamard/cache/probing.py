"""Measures how far each layer's queries magnify the rounding of its keys.

A rotated key's error is spread evenly over its channels, so a score's error goes with the whole
size of the query, also in directions in which the keys never vary. An ordinary layer's scores move
by 1 to 3 times the keys' relative error, and those of Pythia's last layers by over 100 times.
"""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache

from .. import kernels
from ..kernels import FIRST, STEP, Mask
from .packed import balancing

_swapping = threading.Lock()


def _magnification(q: mx.array, k: mx.array, scale: float, knows_queries: bool) -> mx.array:
    """The RMS error of a score over the relative error of the balanced keys."""
    q, k = (x[:, :, FIRST:].astype(mx.float32) for x in (q, k))
    centred = k - k[:, :, :STEP].mean(axis=2, keepdims=True)
    queries = mx.square(q * scale).reshape(*k.shape[:2], -1, k.shape[3]).mean(2, keepdims=True)
    weights = mx.square(balancing(centred[:, :, :STEP], queries if knows_queries else None))
    keys = mx.square(centred).mean(axis=2, keepdims=True)
    return mx.sqrt(((queries / weights).sum(axis=3) * (keys * weights).mean(axis=3)).mean())


class Probe(KVCache):
    """A precise cache for one prompt, which notes the magnification of each reader of its keys."""

    def __init__(self) -> None:
        super().__init__()
        self.fetched: mx.array | None = None  # the keys that the architecture's own code was given
        self.latent = False  # the scores come from both sides, as in DeepSeek's attention
        self._found: list[mx.array] = []

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        self.fetched, values = super().update_and_fetch(keys, values)
        return self.fetched, values

    def update_and_attend(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask, softcap: float
    ) -> mx.array:
        self._found.append(_magnification(q, k, scale, knows_queries=True))
        k, v = super().update_and_fetch(k, v)
        return kernels.attention(q, k, v, scale, mask, softcap)

    def overhear(self, q: mx.array, k: mx.array, scale: float, mask: Mask) -> None:
        """A call of MLX's attention counts if it reads these keys, or is the first after them."""
        if self.fetched is None or not q.shape[2] == k.shape[2] == self.offset:
            return
        if self._found and k is not self.fetched:
            return
        self._found.append(_magnification(q, k, scale, knows_queries=False))
        self.latent = k.shape != self.fetched.shape
        if self.latent and isinstance(mask, mx.array) and mask.dtype != mx.bool_:
            # The rotary part of the scores comes as the mask, whose last row hides nothing.
            self._found.append(mx.sqrt(mask[..., -1, FIRST:].astype(mx.float32).var(-1).mean()))

    def magnification(self) -> float | None:
        """None if no queries were seen."""
        if not self._found:
            return None
        largest = float(mx.stack(self._found).max())
        return math.inf if math.isnan(largest) else largest


@contextlib.contextmanager
def overheard(probes: list[Probe]) -> Iterator[None]:
    """mlx-lm's architectures show their queries only to MLX's attention, so that is swapped.

    A program shows those of layers that share keys to the kernels' own.
    """
    thread = threading.current_thread()

    def overhear(*heard: Any) -> None:
        if threading.current_thread() is thread:
            for probe in probes:
                probe.overhear(*heard)

    with _swapping:
        fused, own = mx.fast.scaled_dot_product_attention, kernels.attention

        def through_mlx(q: mx.array, k: mx.array, v: mx.array, **settings: Any) -> mx.array:
            overhear(q, k, settings["scale"], settings.get("mask"))
            return fused(q, k, v, **settings)

        def through_kernels(
            q: mx.array, k: mx.array, v: mx.array, scale: float, *rest: Any, **more: Any
        ) -> mx.array:
            overhear(q, k, scale, None)
            return own(q, k, v, scale, *rest, **more)

        mx.fast.scaled_dot_product_attention, kernels.attention = through_mlx, through_kernels
        try:
            yield
        finally:
            mx.fast.scaled_dot_product_attention, kernels.attention = fused, own
