"""The operations that the rest of the package calls. Their references say what each computes."""

import mlx.core as mx

from . import drawing, reference, token_ops
from .dispatch import dispatched
from .operands import MOST_STEP_TOKENS, SORTED_FROM, Activation, Clamped, Norm, Projection, Table

transform = dispatched(reference.transform)
linear = dispatched(reference.linear)
expert_linear = dispatched(reference.expert_linear)
look_up = dispatched(reference.look_up)
split_heads = dispatched(reference.split_heads)
attention = dispatched(reference.attention)
packed_attention = dispatched(reference.packed_attention)
route = dispatched(token_ops.route)
gated = dispatched(token_ops.gated)
combine = dispatched(token_ops.combine)
delta_rule = dispatched(token_ops.delta_rule)
cross_entropy = dispatched(reference.cross_entropy)
divergence = dispatched(reference.divergence)
sample = dispatched(reference.sample)
draw = dispatched(drawing.draw)
gram = dispatched(reference.gram)
sweep = dispatched(reference.sweep)
trellis_sweep = dispatched(reference.trellis_sweep)


@dispatched
def normed_sum(x: mx.array, norm: Norm, residual: mx.array | None) -> mx.array:
    """`residual + norm(x)`, times the norm's factor for the sum."""
    return reference.saturated_sum(transform(x, norm), residual, norm.sum_factor)


@dispatched
def chosen_linear(x: mx.array, indices: mx.array, experts: Projection) -> mx.array:
    """`linear` with each expert of `indices`. `x` has a row for each, or one for each token."""
    x = transform(x, experts.before, experts.rotation)
    x = mx.expand_dims(x, -2 if x.ndim > indices.ndim else (-2, -3))
    return expert_linear(x, indices, experts.matrix, None, False).squeeze(-2)


@dispatched
def through_experts(
    x: mx.array,
    indices: mx.array,
    stacks: tuple[Projection, Projection, Projection],
    function: Activation | Clamped,
) -> mx.array:
    """What each expert of `indices` makes of its token, by the `stacks` of gate, up and down."""
    gate, up, down = stacks
    if x.shape[1] <= MOST_STEP_TOKENS or indices.size < SORTED_FROM:
        inner = gated(chosen_linear(x, indices, gate), chosen_linear(x, indices, up), function)
        return chosen_linear(inner, indices, down)
    order = mx.argsort(indices.flatten())
    chosen = indices.flatten()[order]

    def product(rows: mx.array, experts: Projection) -> mx.array:
        return expert_linear(rows, chosen, experts.matrix, experts.rotation, True)

    rows = transform(x, gate.before).reshape(-1, 1, x.shape[-1])[order // indices.shape[-1]]
    y = product(gated(product(rows, gate), product(rows, up), function), down)
    return y[mx.argsort(order)].reshape(*indices.shape, -1)


@dispatched
def embed(tokens: mx.array, table: Table, dtype: mx.Dtype) -> mx.array:
    return token_ops.embed(tokens, table, dtype, look_up, transform)


@dispatched
def unembed(x: mx.array, table: Table, norm: Norm | None = None) -> mx.array:
    return token_ops.unembed(transform(x, norm), table, linear)
