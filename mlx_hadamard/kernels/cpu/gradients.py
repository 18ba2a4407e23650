"""The CPU back end inside `mx.grad`: the same kernels, each with its derivative.

MLX's own would spend most of a backward pass in scalar `exp` and in its quantized matmul. As in
the plain back end, None leaves an operation to the reference.
"""

from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from .. import reference
from ..operands import Activation, Heads, Mask, Matrix, Prologue, Rotation, Scheme
from ..tracing import derived, finished_experts, trained_ranges, with_output_scales
from . import backend as cpu
from . import structs
from .buffers import Pins, output
from .library import native

_WIDENED_AT_ONCE = 1 << 24


def _activated(x: mx.array, activation: Activation) -> mx.array | None:
    def backward(dy: mx.array) -> mx.array:
        pin, (dx, out), width = Pins(), output(x.shape), dy.shape[-1]
        native().mh_activation_gradient(
            pin(x), pin(dy), out, dy.size // width, width, structs.prologue(activation)[1]
        )
        return dx

    return derived(cpu.transform(x, activation), (x,), backward)


def _rotated(x: mx.array, rotation: Rotation) -> mx.array | None:
    def backward(dy: mx.array) -> tuple[mx.array, mx.array]:
        mixed = cpu.transform(dy, None, Rotation(mx.ones(x.shape[-1]), rotation.block))
        assert mixed is not None
        return mixed * rotation.multiplier, (mixed * x).reshape(-1, x.shape[-1]).sum(axis=0)

    return derived(cpu.transform(x, None, rotation), (x, rotation.multiplier), backward)


def transform(
    x: mx.array,
    before: Prologue = None,
    rotation: Rotation | None = None,
    transposed: bool = False,
    scheme: Scheme | None = None,
) -> mx.array | None:
    if transposed or x.dtype != mx.float32:
        return None
    y = _activated(x, before) if isinstance(before, Activation) else reference.transform(x, before)
    if y is not None and rotation is not None:
        y = _rotated(y, rotation)
    if y is not None and scheme is not None:  # the gradient passes straight through
        y = derived(cpu.transform(y, scheme=scheme), (y,), lambda dy: dy)
    return y


def _range_gradients(x: mx.array, dy: mx.array, matrix: Matrix) -> tuple[mx.array, mx.array]:
    pin, shape, dtype = Pins(), matrix.parts["scales"].shape, matrix.parts["scales"].dtype
    levels = replace(matrix, parts={"scales": mx.ones(shape), "biases": mx.zeros(shape)})
    (d_scales, scales_out), (d_biases, biases_out) = output(shape), output(shape)
    native().mh_range_gradients(
        pin(x), pin(dy), x.size // x.shape[-1], structs.matrix(levels), scales_out, biases_out
    )
    return d_scales.astype(dtype), d_biases.astype(dtype)


def _through(dy: mx.array, matrix: Matrix) -> mx.array:
    """`dy` times the matrix. A source's head is widened in slices, which its size needs."""
    (rows, width), dx = matrix.shape, mx.array(0.0)
    step = rows if matrix.scheme else max(_WIDENED_AT_ONCE // width, 1)
    for start in range(0, rows, step):
        part = matrix if step >= rows else matrix.rows(slice(start, start + step))
        dense, out = output(part.shape)
        native().mh_unpack(structs.matrix(part), out)
        mx.eval(dx := dx + dy[..., start : start + step] @ dense)  # or every `dense` would be held
    return dx


def linear(
    x: mx.array,
    matrix: Matrix,
    before: Prologue = None,
    rotation: Rotation | None = None,
    residual: mx.array | None = None,
) -> mx.array | None:
    if (rotated := transform(x, before, rotation, scheme=matrix.input_scheme)) is None:
        return None
    product, ranges = replace(matrix, bias=None, input_scheme=None), trained_ranges(matrix)

    def backward(dy: mx.array) -> Any:
        dx = _through(dy, product)
        return (dx, *_range_gradients(rotated, dy, product)) if ranges else dx

    if (y := derived(cpu.linear(rotated, product), (rotated, *ranges), backward)) is None:
        return None
    y = with_output_scales(y, matrix)
    y = y if matrix.bias is None else y + matrix.bias
    return y if residual is None else y + residual


def expert_linear(
    x: mx.array, indices: mx.array, stack: Matrix, rotation: Rotation | None, ordered: bool
) -> mx.array | None:
    if trained_ranges(stack) or x.shape[-2] != 1:
        return None
    if (rotated := transform(x, None, rotation, scheme=stack.input_scheme)) is None:
        return None
    shape = mx.broadcast_shapes(x.shape[:-2], indices.shape)
    rows = mx.broadcast_to(rotated, (*shape, *x.shape[-2:]))
    product = replace(stack, bias=None, input_scheme=None)

    def backward(dy: mx.array) -> mx.array:
        order, shares = cpu.by_expert(np.broadcast_to(np.array(indices), shape).ravel(), product)
        dy = dy.reshape(len(order), -1)[mx.array(order)]
        parts = [_through(dy[places.start : places.stop], expert) for expert, places in shares]
        return mx.concatenate(parts)[mx.array(np.argsort(order))].reshape(rows.shape)

    y = derived(cpu.expert_linear(rows, indices, product, None, ordered), (rows,), backward)
    return None if y is None else finished_experts(y, indices, stack)


def split_heads(qkv: mx.array, heads: Heads, offset: int | mx.array = 0) -> Any:
    if heads.query_norm or heads.key_norm or heads.interleaved or not heads.usual:
        return None

    def joined(parts: Any) -> mx.array:
        return mx.concatenate([x.swapaxes(1, 2).flatten(-2) for x in parts], axis=-1)

    def backward(parts: tuple[mx.array, ...]) -> mx.array:
        reverse = None if heads.frequencies is None else -heads.frequencies  # undoes RoPE
        return joined(cpu.split_heads(joined(parts), replace(heads, frequencies=reverse), offset))

    return derived(cpu.split_heads(qkv, heads, offset), (qkv,), backward)  # type: ignore[arg-type]


def attention(
    q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask = None, softcap: float = 0.0
) -> mx.array | None:
    def backward(dy: mx.array) -> tuple[mx.array, ...]:
        pin = Pins()
        job = cpu.attention_job(q, k, v, scale, mask, 0.0, pin)
        assert job is not None
        arrays, addresses = zip(
            *(output((*q.shape[:2], *x.shape[2:])) for x in (q, k, v)), strict=True
        )
        native().mh_attention_gradients(job[0], pin(dy), *addresses)
        return arrays[0], *(mx.unflatten(x, 1, (k.shape[1], -1)).sum(axis=2) for x in arrays[1:])

    return None if softcap else derived(cpu.attention(q, k, v, scale, mask), (q, k, v), backward)


def _softmax(logits: mx.array, factors: mx.array) -> mx.array:
    pin, (y, out) = Pins(), output(logits.shape)
    native().mh_softmax(pin(logits), pin(factors), out, *logits.shape)
    return y


def cross_entropy(logits: mx.array, targets: mx.array) -> mx.array | None:
    def backward(dy: mx.array) -> mx.array:
        return _softmax(logits, dy).at[mx.arange(len(targets)), targets].subtract(dy)

    return derived(cpu.cross_entropy(logits, targets), (logits,), backward)


def divergence(original: mx.array, other: mx.array) -> tuple[mx.array, mx.array] | None:
    """Only `other` gets a gradient."""
    if (result := cpu.divergence(original, other)) is None:
        return None
    kl = derived(result[0], (other,), lambda dy: _softmax(other, dy) - _softmax(original, dy))
    return kl, result[1]


sample = cpu.sample
