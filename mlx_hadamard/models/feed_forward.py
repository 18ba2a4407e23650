"""What follows attention in a decoder layer, as kernel operations."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from .. import kernels
from ..kernels import Activation, Clamped, Norm, Projection, Routing
from .projection import Step

# Takes an input, a residual to add to the output, and what the layer's own embedding gives.
FeedForward = Callable[[mx.array, mx.array | None, mx.array | None], mx.array]


def added(residual: mx.array | None, step: Step, x: mx.array, post_norm: Norm | None) -> mx.array:
    """`residual + post_norm(step(x))`."""
    if post_norm is None:
        return step(x, residual)
    return kernels.normed_sum(step(x, None), post_norm, residual)


@dataclass(frozen=True)
class MLP:
    inward: Step
    outward: Step | None  # None if `inward` is all of it, such as mlx-lm's mixture of experts
    post_norm: Norm | None

    def __call__(self, x: mx.array, residual: mx.array | None, _: mx.array | None) -> mx.array:
        if self.outward is None:
            return added(residual, self.inward, x, self.post_norm)
        return added(residual, self.outward, self.inward(x, None), self.post_norm)


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """A mixture of experts for one token of each sequence. A prompt's tokens are better sorted."""

    router: Step
    routing: Routing
    gate: Projection
    up: Projection
    function: Activation | Clamped
    down: Projection
    shared: tuple[MLP, Step] | None = None  # an expert for every token, and the logit of its weight

    def __call__(self, x: mx.array, residual: mx.array | None, _: mx.array | None) -> mx.array:
        weights, indices = kernels.route(self.router(x, None), self.routing)
        gate, up = (kernels.chosen_linear(x, indices, each) for each in (self.gate, self.up))
        results = kernels.chosen_linear(kernels.gated(gate, up, self.function), indices, self.down)
        shared = (self.shared[0](x, None, None), self.shared[1](x, None)) if self.shared else ()
        return kernels.combine(results, weights, residual, *shared)


@dataclass(frozen=True, kw_only=True)
class SideBySide:
    """Gemma 4's MLP and mixture, each with a norm after it, and another after their sum."""

    mlp: MLP
    mixture: Mixture
    mixture_norm: Norm
    post_norm: Norm

    def __call__(self, x: mx.array, residual: mx.array | None, _: mx.array | None) -> mx.array:
        dense = self.mlp(x, None, None)
        both = kernels.normed_sum(self.mixture(x, None, None), self.mixture_norm, dense)
        return kernels.normed_sum(both, self.post_norm, residual)


@dataclass(frozen=True, kw_only=True)
class WithLayerInput:
    """After `first`, Gemma 4 adds what it makes of an embedding of the layer's own."""

    first: FeedForward
    gate: Step
    function: Activation
    outward: Step
    post_norm: Norm

    def __call__(self, x: mx.array, residual: mx.array | None, own: mx.array | None) -> mx.array:
        assert own is not None
        h = self.first(x, residual, None)
        opened = kernels.gated(self.gate(h, None), own, self.function)
        return added(h, self.outward, opened, self.post_norm)
