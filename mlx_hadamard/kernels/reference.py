"""Every operation in plain MLX. These define what the fast kernels must compute."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..model_file.transform import rotate, round_activations
from ..model_file.trellis import trellis_rows, trellis_span
from .device import on_cuda
from .operands import (
    CLIP,
    MLX_MODES,
    RANGE_DTYPE,
    SEGMENT,
    Activation,
    CachedTokens,
    Heads,
    Mask,
    Matrix,
    Norm,
    Prologue,
    Rotation,
    Scheme,
)
from .rounding import sweep as sweep
from .tracing import shapeless, transforming
from .viterbi import trellis_sweep as trellis_sweep

_WIDENED_WHOLE, _WIDENED_AT_ONCE = 1 << 25, 1 << 20  # weights


@shapeless
def _gelu_tanh(x: mx.array) -> mx.array:
    """MLX's own is long enough to meet the fault that `shapeless` avoids."""
    t = mx.clip(x, -10, 10)  # beyond this tanh is ±1, and the cube could overflow
    return 0.5 * x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (t + 0.044715 * t**3)))


FUNCTIONS = {"silu": nn.silu, "gelu": nn.gelu, "gelu_tanh": _gelu_tanh}


@shapeless
def _gate(gate: mx.array, up: mx.array, function: str) -> mx.array:
    return FUNCTIONS[function](gate.astype(mx.float32)) * up


def _prologue(x: mx.array, before: Prologue) -> mx.array:
    if isinstance(before, Activation):
        if before.gated:
            gate, up = mx.split(x, 2, axis=-1)
            return _gate(gate, up, before.function)
        return FUNCTIONS[before.function](x.astype(mx.float32))
    if isinstance(before, Norm):
        if before.centred:
            return mx.fast.layer_norm(x, before.gain, before.shift, before.eps)
        return mx.fast.rms_norm(x, before.gain, before.eps)
    return x


def transform(
    x: mx.array,
    before: Prologue = None,
    rotation: Rotation | None = None,
    transposed: bool = False,
    scheme: Scheme | None = None,
) -> mx.array:
    """A norm or an activation, then `(x * multiplier) @ H`, over the last axis.

    Transposed, the rotation is `(x @ H) * multiplier`. Last comes rounding on `scheme`, as for
    activations. The result has the dtype of `x`.
    """
    y = _prologue(x, before)
    if rotation is not None:
        y = rotate(y, rotation.multiplier, rotation.block, transposed)
    if scheme is not None:
        y = round_activations(y, scheme.bits, scheme.group_size, scheme.mode)
    return y.astype(x.dtype)


def saturated_sum(x: mx.array, residual: mx.array | None, factor: mx.array | None) -> mx.array:
    """Gemma's residual stream overflows float16, and mlx-lm saturates it."""
    if residual is not None:
        x, limit = x + residual, mx.finfo(mx.float16).max
        x = mx.clip(x, -limit, limit) if x.dtype == mx.float16 else x
    return x if factor is None else x * factor


def _as_mlx_takes_it(matrix: Matrix) -> dict[str, Any]:
    """A packed matrix as the keywords of MLX's quantized operations."""
    assert matrix.scheme is not None
    if matrix.mode not in MLX_MODES:
        raise ValueError(f"No kernel reads the {matrix.mode!r} codec.")
    return {**matrix.parts, **vars(matrix.scheme)}


def dequantize(matrix: Matrix, dtype: mx.Dtype) -> mx.array:
    """The dense weights."""
    if matrix.scheme is None:
        return matrix.weight.astype(dtype)
    if layout := matrix.trellis:
        return trellis_span(matrix.tensors, layout, 0, layout.rows).astype(dtype)
    packing = _as_mlx_takes_it(matrix)
    if matrix.mode == "affine":  # or MLX would multiply in the dtype that they are stored in
        packing |= {name: x.astype(dtype) for name, x in matrix.parts.items()}
    return mx.dequantize(matrix.weight, **packing, dtype=dtype)


def look_up(matrix: Matrix, rows: mx.array, dtype: mx.Dtype) -> mx.array:
    """Some rows of an embedding."""
    if layout := matrix.trellis:
        return trellis_rows(matrix.tensors, layout, rows).astype(dtype)
    return dequantize(matrix.rows(rows), dtype)


def _through_dense(product: Callable[..., mx.array], x: mx.array, matrix: Matrix) -> mx.array:
    """`product(x, dense weights)`. A gradient unpacks them again, rather than hold them."""
    if matrix.scheme is None:
        return product(x, matrix.weight)

    def unpacking(x: mx.array, tensors: dict[str, mx.array]) -> mx.array:
        return product(x, dequantize(matrix.with_tensors(tensors), x.dtype))

    return mx.checkpoint(unpacking)(x, matrix.tensors)


def _product(x: mx.array, weight: mx.array) -> mx.array:
    """`x @ weight.T`. MLX would first copy a narrower matrix whole into the dtype of `x`."""
    if weight.dtype == x.dtype or weight.size <= _WIDENED_WHOLE:
        return x @ weight.T
    step = max(_WIDENED_AT_ONCE // weight.shape[1], 1)
    return mx.concatenate([x @ weight[i : i + step].T for i in range(0, len(weight), step)], -1)


def _fails_on_cuda(x: mx.array, matrix: Matrix) -> bool:
    """Whether MLX's packed product of the two is one of those that are broken there."""
    if matrix.mode != "affine":
        return False
    scales = matrix.parts["scales"]
    if scales.shape[-1] == 1:  # on Hopper, it returns whatever was in memory
        return True
    # A float32 tile of 64 tokens by 128 inputs needs more shared memory than MLX asks for.
    tokens, group_size = x.size // x.shape[-1], x.shape[-1] // scales.shape[-1]
    return mx.result_type(x, scales) == mx.float32 and group_size > 64 and tokens > 32


def linear(
    x: mx.array,
    matrix: Matrix,
    before: Prologue = None,
    rotation: Rotation | None = None,
    residual: mx.array | None = None,
) -> mx.array:
    """`transform(x, before, rotation) @ matrix.T + bias + residual`."""
    x = transform(x, before, rotation, scheme=matrix.input_scheme)
    if matrix.mode in MLX_MODES and not (on_cuda() and _fails_on_cuda(x, matrix)):
        y = mx.quantized_matmul(x, matrix.weight, **_as_mlx_takes_it(matrix))
    else:
        y = _through_dense(_product, x, matrix)
    if matrix.bias is not None:
        y = y + matrix.bias
    return y if residual is None else y + residual


def expert_linear(
    x: mx.array, indices: mx.array, stack: Matrix, rotation: Rotation | None, ordered: bool
) -> mx.array:
    """`linear` with the matrix of `stack` that each of `indices` names.

    `x` is (..., 1, inputs), and its leading axes broadcast with `indices`, which may be `ordered`.
    """
    x = transform(x, rotation=rotation, scheme=stack.input_scheme)
    chosen: dict[str, Any] = {"rhs_indices": indices, "sorted_indices": ordered}
    if stack.mode in MLX_MODES:
        y = mx.gather_qmm(x, stack.weight, **_as_mlx_takes_it(stack), **chosen)
    else:
        # With ordered indices, and in a gradient, CUDA misreads a stack that is a slice of another.
        if (ordered or transforming()) and on_cuda():
            stack = replace(stack, weight=mx.contiguous(stack.weight))
        y = _through_dense(lambda x, w: mx.gather_mm(x, w.swapaxes(1, 2), **chosen), x, stack)
    return y if stack.bias is None else y + stack.bias[indices][..., None, :]


def split_heads(qkv: mx.array, heads: Heads, offset: int | mx.array = 0) -> tuple[mx.array, ...]:
    """(batch, length, all heads) to queries, keys and values, each (batch, heads, length, size).

    Queries and keys go through their norms and RoPE. `offset` is the first token's position. Heads
    of one part give only the queries.
    """
    if isinstance(offset, mx.array) and offset.size == 1:
        offset = offset.squeeze()  # or on CUDA, MLX's RoPE reads past it for a batch's other rows
    if heads.interleaved:
        q, k, v = mx.split(mx.unflatten(qkv, -1, (heads.queries, -1)), 3, axis=-1)
    else:
        first = heads.queries * (1 + heads.gated)
        q, k, v = mx.split(mx.unflatten(qkv, -1, (-1, heads.size)), [first, first + heads.keys], -2)
        q, v = q[..., ::2, :] if heads.gated else q, k if heads.parts == 2 else v

    def with_rope(x: mx.array, norm: Norm | None) -> mx.array:
        x = transform(x, norm).swapaxes(1, 2)
        return x if heads.rope is None else heads.rope(x, offset=offset)

    if heads.parts == 1:
        return (with_rope(q, heads.query_norm),)
    if heads.values_normed and heads.key_norm:
        v = mx.fast.rms_norm(v, None, heads.key_norm.eps)
    return with_rope(q, heads.query_norm), with_rope(k, heads.key_norm), v.swapaxes(1, 2)


def attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    scale: float,
    mask: Mask = None,
    softcap: float = 0.0,
    sinks: mx.array | None = None,
) -> mx.array:
    """`softmax(scale * q @ k.T) @ v` as (batch, length, heads * size).

    `mask` is None, "causal" or an array. With `softcap`, a score s becomes `c * tanh(s / c)`.
    Without it, each head's softmax may have one more score, its sink.
    """
    if not softcap:
        sinks = None if sinks is None else sinks.astype(q.dtype)
        y = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks)
        return y.swapaxes(1, 2).flatten(-2)
    k, v = (mx.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = softcap * mx.tanh((q * (scale / softcap)) @ k.swapaxes(-1, -2))
    if isinstance(mask, str):
        length, total = scores.shape[-2:]
        mask = mx.tri(length, total, total - length, dtype=mx.bool_)
    if mask is not None:
        floor = mx.finfo(scores.dtype).min
        scores = mx.where(mask, scores, floor) if mask.dtype == mx.bool_ else scores + mask
    return (mx.softmax(scores, axis=-1, precise=True) @ v).swapaxes(1, 2).flatten(-2)


def clipped_levels(x: mx.array, scheme: Scheme) -> tuple[mx.array, mx.array, mx.array]:
    """How a cache rounds: levels, scales and biases, each with an axis for a group's members."""
    groups, steps = mx.unflatten(x, -1, (-1, scheme.group_size)), 2**scheme.bits - 1
    low, high = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
    scales = ((high - low) / (steps + 2 * CLIP)).astype(RANGE_DTYPE)
    biases = ((high + low - steps * scales.astype(mx.float32)) / 2).astype(RANGE_DTYPE)
    return (
        mx.clip(mx.round((groups - biases) / mx.maximum(scales, 1e-30)), 0, steps),
        scales,
        biases,
    )


def unpack_tokens(tokens: CachedTokens, start: int, end: int) -> mx.array:
    """Some of the packed tokens, in the basis and the dtype in which they came."""
    x = dequantize(tokens.span(start, end), mx.float32)
    x = rotate(x, 1 / tokens.multiplier, tokens.scheme.group_size, transposed=True)
    return (x + tokens.offsets[:, :, mx.arange(start, end) // SEGMENT]).astype(tokens.precise.dtype)


def packed_attention(
    q: mx.array, keys: CachedTokens, values: CachedTokens, scale: float
) -> mx.array:
    """Causal `attention` of the latest precise tokens, over all the packed and precise ones.

    Kernels unpack nothing: they rotate the queries to meet the keys, and rotate the result back.
    """
    k, v = (
        mx.concatenate([unpack_tokens(x, 0, x.length), x.precise], axis=2).astype(q.dtype)
        for x in (keys, values)
    )
    return attention(q, k, v, scale, "causal")


def _log_probabilities(logits: mx.array) -> mx.array:
    # Some models' logits are near 1000, where float32 cannot hold the log of the sum exactly.
    shifted = logits.astype(mx.float32) - logits.max(axis=-1, keepdims=True)
    return shifted - mx.logsumexp(shifted, axis=-1, keepdims=True)


def cross_entropy(logits: mx.array, targets: mx.array) -> mx.array:
    """`-log softmax(logits)[target]` for each row, in float32."""
    return -mx.take_along_axis(_log_probabilities(logits), targets[:, None], axis=-1)[:, 0]


def divergence(original: mx.array, other: mx.array) -> tuple[mx.array, mx.array]:
    """For each row of logits, KL(original ‖ other) and whether both put the same token first.

    It sums `p log(p/q) + q - p`. No such term is negative, and an error in a normalizer cancels
    to first order, so two nearly equal models do not come out below zero.
    """
    log_p, log_q = _log_probabilities(original), _log_probabilities(other)
    p = mx.exp(log_p)
    terms = mx.where(p > 0, p * (log_p - log_q), 0) + (mx.exp(log_q) - p)
    return mx.maximum(terms.sum(axis=-1), 0), original.argmax(axis=-1) == other.argmax(axis=-1)


def sample(logits: mx.array, uniform: mx.array) -> mx.array:
    """For each row, the first token whose cumulative probability exceeds `uniform`."""
    cumulative = mx.cumsum(mx.exp(_log_probabilities(logits)), axis=-1)
    passed = (cumulative <= uniform[:, None] * cumulative[:, -1:]).sum(axis=-1)
    return mx.minimum(passed, logits.shape[-1] - 1).astype(mx.int32)


def gram(x: mx.array) -> mx.array:
    """`x.T @ x` in float32, for a matrix or for each of a stack."""
    x = x.astype(mx.float32)
    return x.swapaxes(-1, -2) @ x


def exact_matmul(a: mx.array, b: mx.array) -> mx.array:
    """`a @ b` in true float32, lazily. CUDA's own keeps 10 bits of each factor, hence three."""
    a, b = a.astype(mx.float32), b.astype(mx.float32)
    if not mx.cuda.is_available():
        return a @ b
    a_high, b_high = ((x.view(mx.int32) & -(1 << 13)).view(mx.float32) for x in (a, b))
    return a_high @ b_high + (a_high @ (b - b_high) + (a - a_high) @ b_high)
