"""The Linux CPU back end: vectorized, threaded C behind the reference's signatures.

These kernels run at once instead of joining MLX's lazy graph. Each returns None for input that it
does not handle, malformed input included, which leaves the result or the error to the reference.
"""

import ctypes
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from .. import reference
from ..operands import (
    Activation,
    CachedTokens,
    DeltaRule,
    Heads,
    Mask,
    Matrix,
    Norm,
    Prologue,
    Rotation,
    Scheme,
    Table,
    output_width,
)
from . import structs
from .buffers import Pins, output
from .library import native
from .logits import cross_entropy as cross_entropy
from .logits import divergence as divergence
from .logits import draw as draw
from .logits import sample as sample
from .solver import gram as gram
from .solver import sweep as sweep
from .solver import trellis_sweep as trellis_sweep


def _steps(x: mx.array, before: Prologue, rotation: Rotation | None) -> tuple[Any, Any, Any] | None:
    """The norm, activation and rotation as C takes them, if they fit `x`."""
    if not (x.size and x.dtype in structs.DTYPES and structs.fits(x.shape[-1], before, rotation)):
        return None
    return *structs.prologue(before), structs.rotation(rotation)


def transform(
    x: mx.array,
    before: Prologue = None,
    rotation: Rotation | None = None,
    transposed: bool = False,
    scheme: Scheme | None = None,
) -> mx.array | None:
    if (steps := _steps(x, before, rotation)) is None:
        return None
    pin, width = Pins(), output_width(x, before)
    if scheme is not None and width % scheme.group_size:
        return None
    y, out = output((*x.shape[:-1], width))
    native().mh_transform(
        pin(x), out, y.size // width, width, *steps, transposed, structs.rounding(scheme)
    )
    if scheme is not None and scheme.minifloat:
        y = reference.transform(y, scheme=scheme)
    return y if x.dtype == mx.float32 else y.astype(x.dtype)


def linear(
    x: mx.array,
    matrix: Matrix,
    before: Prologue = None,
    rotation: Rotation | None = None,
    residual: mx.array | None = None,
) -> mx.array | None:
    if not structs.readable(matrix):
        return None
    steps, (outputs, inputs) = _steps(x, before, rotation), matrix.shape
    shape = (*x.shape[:-1], outputs)
    if steps is None or output_width(x, before) != inputs or outputs == 0:
        return None
    if residual is not None and residual.shape != shape:
        return None
    if (scheme := matrix.input_scheme) and scheme.minifloat:
        if (rounded := transform(x, before, rotation, scheme=scheme)) is None:
            return None
        x, steps = rounded, (None, None, None)
    pin = Pins()
    y, out = output(shape)
    native().mh_linear(
        pin(x), out, y.size // outputs, structs.matrix(matrix), *steps, pin(residual)
    )
    return y if x.dtype == mx.float32 else y.astype(x.dtype)


def by_expert(chosen: np.ndarray, stack: Matrix) -> tuple[np.ndarray, list[tuple[Matrix, range]]]:
    """The order that sorts `chosen`, and each of its experts with its places in that order."""
    experts, counts = np.unique(chosen, return_counts=True)
    shares, start = [], 0
    for expert, count in zip(experts.tolist(), counts.tolist(), strict=True):
        if (key := f"expert {expert}") not in stack.memo:
            stack.memo[key] = replace(stack.rows(expert), input_scheme=None)
        shares.append((stack.memo[key], range(start, start := start + count)))
    return np.argsort(chosen, kind="stable"), shares


def expert_linear(
    x: mx.array, indices: mx.array, stack: Matrix, rotation: Rotation | None, ordered: bool
) -> mx.array | None:
    """Each expert takes all its tokens at once."""
    shape, (outputs, width) = mx.broadcast_shapes(x.shape[:-2], indices.shape), stack.shape
    if x.shape[-2:] != (1, width) or not indices.size or not structs.readable(stack):
        return None
    if (prepared := transform(x, None, rotation, scheme=stack.input_scheme)) is None:
        return None
    mx.eval(indices)
    chosen = np.broadcast_to(np.array(indices), shape).ravel()
    if chosen.min() < 0 or chosen.max() >= len(stack.weight):
        return None
    order, shares = by_expert(chosen, stack)
    tokens = np.broadcast_to(np.arange(x.size // width).reshape(x.shape[:-2]), shape).ravel()
    pin, (y, out) = Pins(), output((len(chosen), outputs))
    rows = pin(prepared.reshape(-1, width)[mx.array(tokens[order])])
    assert rows is not None
    for expert, places in shares:
        addresses = rows + 4 * places.start * width, out + 4 * places.start * outputs
        native().mh_linear(*addresses, len(places), structs.matrix(expert), None, None, None, None)
    return y[mx.array(np.argsort(order))].reshape(*shape, 1, -1).astype(x.dtype)


def gated(gate: mx.array, up: mx.array, function: object, head: int = 0) -> mx.array | None:
    if not isinstance(function, Activation) or head:
        return None
    return transform(mx.concatenate([gate, up], axis=-1), replace(function, gated=True))


def delta_rule(
    rule: DeltaRule, recent: mx.array, state: mx.array, *projected: mx.array
) -> tuple[mx.array, mx.array, mx.array] | None:
    (batch, length, width), shapes = projected[0].shape, (recent.shape, state.shape)
    if any(x.dtype != mx.float32 or x.shape[:2] != (batch, length) for x in projected):
        return None
    fits = structs.delta_rule_fits(rule, tuple(x.shape[2] for x in projected))
    if not fits or shapes != rule.state_shapes(batch) or not (length and recent.size):
        return None
    pin, (y, out) = Pins(), output((batch, length, state.shape[1] * state.shape[2]))
    (new_recent, recent_out), (new_state, state_out) = map(output, shapes)
    states = (ctypes.c_void_p * 4)(pin(recent), pin(state), recent_out, state_out)
    inputs = [*map(pin, projected), None, None][:3]
    native().mh_delta_rule(structs.delta_rule(rule), *inputs, width, states, out, batch, length)
    return y, new_recent, new_state


def look_up(matrix: Matrix, rows: mx.array, dtype: mx.Dtype) -> mx.array | None:
    layout = matrix.trellis
    if not structs.readable(matrix) or (layout and layout.mixed) or not rows.size:
        return None
    mx.eval(rows, matrix.parts)
    at = np.array(rows).ravel()
    if at.min() < 0 or at.max() >= matrix.shape[0]:
        return None
    if layout and layout.reordered:
        at = np.asarray(matrix.parts["positions"])[at]
    y, out = output((*rows.shape, matrix.shape[1]))
    native().mh_look_up(structs.matrix(matrix), at.astype(np.int32).tobytes(), out, rows.size)
    return y if dtype == mx.float32 else y.astype(dtype)


def _on_host(table: Table) -> tuple[np.ndarray, np.ndarray | None]:
    """The hot rows, and the mean. NumPy adds those in less time than MLX takes to wake."""
    if "cpu" not in table.memo:
        mean = None if table.mean is None else np.array(table.mean.astype(mx.float32))
        table.memo["cpu"] = np.array(table.hot[0] if table.hot else []), mean
    return table.memo["cpu"]


def embed(tokens: mx.array, table: Table, dtype: mx.Dtype) -> mx.array | None:
    if (rows := look_up(table.matrix, tokens, mx.float32)) is None:
        return None
    hot_rows, mean = _on_host(table)
    if table.hot:
        slots = np.searchsorted(hot_rows[1:], asked := np.asarray(tokens), side="right")
        if (lost := look_up(table.hot[1], mx.array(slots), mx.float32)) is None:
            return None
        np.asarray(rows)[...] += np.asarray(lost) * (hot_rows[slots] == asked)[..., None]
    if table.rotation and (rows := transform(rows, None, table.rotation, True)) is None:
        return None
    if mean is not None:
        np.asarray(rows)[...] += mean
    return rows if dtype == mx.float32 else rows.astype(dtype)


def unembed(x: mx.array, table: Table, norm: Norm | None = None) -> mx.array | None:
    normed = transform(x, norm) if x.dtype == mx.float32 else None
    if normed is None or (y := linear(normed, table.matrix, None, table.rotation)) is None:
        return None
    (hot_rows, mean), logits = _on_host(table), np.asarray(y)
    if table.hot:
        if (lost := linear(normed, table.hot[1], None, table.rotation)) is None:
            return None
        logits[..., hot_rows] += np.asarray(lost)
    if mean is not None:
        logits += (np.asarray(normed) * mean).sum(axis=-1, keepdims=True)
    return y


def split_heads(
    qkv: mx.array, heads: Heads, offset: int | mx.array = 0
) -> tuple[mx.array, mx.array, mx.array] | None:
    batch, length, width = qkv.shape
    if heads.parts == 1 or not heads.rope_is_described:
        return None
    if qkv.dtype != mx.float32 or not qkv.size or width != heads.width:
        return None
    offsets = np.empty(batch, np.int32)
    offsets[:] = offset if isinstance(offset, int) else offset.tolist()
    (q, q_out), (k, k_out), (v, v_out) = (
        output((batch, count, length, heads.size))
        for count in (heads.queries, heads.keys, heads.keys)
    )
    pin = Pins()
    native().mh_split_heads(
        pin(qkv), q_out, k_out, v_out, batch, length, structs.heads(heads), offsets.tobytes()
    )
    return q, k, v


def attention_job(
    q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask, softcap: float, pin: Pins
) -> tuple[Any, mx.array] | None:
    """The arguments as C takes them, and the array that it will fill."""
    (batch, queries, length, size), (_, keys, total, value_size) = q.shape, v.shape
    if not q.dtype == k.dtype == v.dtype == mx.float32 or not q.size or total < length:
        return None
    if k.shape != (batch, keys, total, size) or v.shape[0] != batch or queries % keys:
        return None
    allowed: tuple[int, ...] = (0, 0, 0, 0)
    if isinstance(mask, mx.array):
        if mask.dtype != mx.bool_:
            return None
        mask = mx.broadcast_to(mask, (batch, queries, length, total))
        mx.eval(mask)
        allowed = pin.strided(mask)
    mx.eval(k, v)
    y, out = output((batch, length, queries * value_size))
    job = structs.AttentionJob(
        q=(pin(q), 4 * queries * length * size, 4 * length * size, 4 * size),
        k=pin.strided(k),
        v=pin.strided(v),
        mask=allowed,
        y=out,
        batch=batch,
        queries=queries,
        keys=keys,
        length=length,
        total=total,
        size=size,
        value_size=value_size,
        scale=scale,
        softcap=softcap,
        causal=isinstance(mask, str),
    )
    return ctypes.byref(job), y


def attention(
    q: mx.array, k: mx.array, v: mx.array, scale: float, mask: Mask = None, softcap: float = 0.0
) -> mx.array | None:
    pin = Pins()
    if (prepared := attention_job(q, k, v, scale, mask, softcap, pin)) is None:
        return None
    native().mh_attention(prepared[0])
    return prepared[1]


def packed_attention(
    q: mx.array, keys: CachedTokens, values: CachedTokens, scale: float
) -> mx.array | None:
    (batch, queries, length, size), (_, heads, near, _) = q.shape, keys.precise.shape
    if keys.precise.shape != (batch, heads, near, size) or queries % heads or not keys.length:
        return None
    pin, (y, out) = Pins(), output((batch, queries, length, values.precise.shape[3]))
    job = structs.PackedJob(
        keys=structs.cached_tokens(keys, pin),
        values=structs.cached_tokens(values, pin),
        q=pin(q),
        y=out,
        rows=queries // heads * length,
        length=length,
        far=keys.length,
        near=near,
        scale=scale,
    )
    native().mh_packed_attention(ctypes.byref(job), batch * heads)
    return y.swapaxes(1, 2).flatten(-2).astype(q.dtype)
