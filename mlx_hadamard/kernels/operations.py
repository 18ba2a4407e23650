"""The operations that the rest of the package calls. Their references say what each computes."""

import mlx.core as mx

from . import reference, token_ops
from .dispatch import tuned
from .operands import Norm, Projection

transform = tuned(reference.transform)
linear = tuned(reference.linear)
expert_linear = tuned(reference.expert_linear)
look_up = tuned(reference.look_up)
split_heads = tuned(reference.split_heads)
attention = tuned(reference.attention)
packed_attention = tuned(reference.packed_attention)
route = tuned(token_ops.route)
gated = tuned(token_ops.gated)
combine = tuned(token_ops.combine)
delta_rule = tuned(token_ops.delta_rule)
cross_entropy = tuned(reference.cross_entropy)
divergence = tuned(reference.divergence)
sample = tuned(reference.sample)
gram = tuned(reference.gram)
sweep = tuned(reference.sweep)
trellis_sweep = tuned(reference.trellis_sweep)


@tuned
def normed_sum(x: mx.array, norm: Norm, residual: mx.array | None) -> mx.array:
    """`residual + norm(x)`, times the norm's factor for the sum."""
    return reference.saturated_sum(transform(x, norm), residual, norm.sum_factor)


@tuned
def chosen_linear(x: mx.array, indices: mx.array, experts: Projection) -> mx.array:
    """`linear` with each expert of `indices`. `x` has a row for each, or one for each token."""
    x = transform(x, experts.before, experts.rotation)
    x = mx.expand_dims(x, -2 if x.ndim > indices.ndim else (-2, -3))
    return expert_linear(x, indices, experts.matrix, None, False).squeeze(-2)
