"""The CUDA and Metal back end. Both compile the same sources, except two for packed weights.

Each function returns None for input that its kernel does not fit, and for a variant that failed
its self-check. That leaves the work to the reference.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import KVCache, RotatingKVCache

from .. import reference
from ..operands import CachedTokens, DecoderLayer, Heads, Mask, Matrix, Prologue, Rotation, Scheme
from ..selfcheck import (
    Results,
    exact_sweep,
    exact_trellis_sweep,
    noise,
    noisy_tokens,
    noisy_trellis,
    trusted,
)
from ..tracing import inference_graph
from . import launches, trellis
from .jit import Launch, is_cuda

# On CUDA, up to this many rows of x each take the matvec. A prompt unpacks the weights for cuBLAS:
# that is faster for a long one, and saves a short one minutes of compiling MLX's quantized matmul.
# A batch of single tokens takes that matmul, up to the second number.
# `scripts/benchmark_gpu.py --only matmuls` shows the crossings.
_MATVEC_UP_TO = 4
_QUANTIZED_UP_TO = 128
_TRELLIS_UP_TO = 4  # rows for each matrix, on CUDA and Metal alike. More unpack it.
# Cached values of one head. Beyond this, attention is worth MLX's several launches, which spread a
# head over many cores.
_ATTEND_UP_TO = 1 << 19


def _run(launch: Launch | None, trial: Callable[[], tuple[Any, Results]]) -> list[mx.array] | None:
    """`trial` gives a small launch of the same variant, and what the reference makes of it."""

    def compare() -> tuple[Results, Results]:
        small, expected = trial()
        return small(), expected

    if launch is None or not trusted(launch.file.partition(".")[0], launch.variant, compare):
        return None
    return launch()


def transform(
    x: mx.array,
    before: Prologue = None,
    rotation: Rotation | None = None,
    transposed: bool = False,
    scheme: Scheme | None = None,
) -> mx.array | None:
    if before is None and rotation is None and scheme is None:
        return x
    if scheme is not None and scheme.minifloat:
        y = transform(x, before, rotation, transposed)
        return None if y is None else reference.transform(y, scheme=scheme)
    steps = before, rotation, transposed, scheme

    def trial() -> tuple[Any, Results]:
        small = noise((3, x.shape[-1]), x.dtype)
        expected = reference.transform(small.astype(mx.float32), *steps)
        return launches.transform(small, *steps), [expected]

    result = _run(launches.transform(x, *steps), trial)
    return result[0] if result else None


def _sample_of(matrix: Matrix) -> Matrix:
    """A small matrix that takes the same variant of each kernel."""
    if matrix.trellis is None:
        return matrix.rows(slice(67))
    return noisy_trellis(matrix, (3,) * (matrix.weight.ndim - 2))


def _in_float32(matrix: Matrix) -> Matrix:
    return replace(matrix, weight=reference.dequantize(matrix, mx.float32), scheme=None, parts={})


def _matvec(
    x: mx.array,
    matrix: Matrix,
    before: Prologue,
    rotation: Rotation | None,
    residual: mx.array | None,
) -> list[mx.array] | None:
    launch = trellis.matvec if matrix.trellis else launches.matvec

    def trial() -> tuple[Any, Results]:
        small, top = noise((2, x.shape[-1]), x.dtype), _sample_of(matrix)
        extra = None if residual is None else noise((2, top.shape[0]), residual.dtype)
        expected = reference.linear(
            small.astype(mx.float32), _in_float32(top), before, rotation, extra
        )
        return launch(small, top, before, rotation, extra), [expected]

    return _run(launch(x, matrix, before, rotation, residual), trial)


def _expert_matvec(
    x: mx.array, indices: mx.array, stack: Matrix, rotation: Rotation | None
) -> list[mx.array] | None:
    def launch(x: mx.array, indices: mx.array, stack: Matrix) -> Launch | None:
        shape = mx.broadcast_shapes(x.shape[:-2], indices.shape)
        experts = mx.broadcast_to(indices.astype(mx.uint32), shape).reshape(-1)
        rows = mx.broadcast_to(x, (*shape, *x.shape[-2:]))
        return trellis.matvec(rows, stack, None, rotation, None, experts)

    def trial() -> tuple[Any, Results]:
        small, top, chosen = (
            noise((2, 1, x.shape[-1]), x.dtype),
            _sample_of(stack),
            mx.array([2, 0]),
        )
        wide = small.astype(mx.float32)
        expected = reference.expert_linear(wide, chosen, _in_float32(top), rotation, False)
        return launch(small, chosen, top), [expected]

    return _run(launch(x, indices, stack), trial)


def unpacked(matrix: Matrix, dtype: mx.Dtype) -> mx.array:
    launch = trellis.unpack if matrix.trellis else launches.unpack

    def trial() -> tuple[Any, Results]:
        top = _sample_of(matrix)
        return launch(top, dtype), [reference.dequantize(top, mx.float32)]

    result = _run(launch(matrix, dtype), trial)
    return result[0] if result else reference.dequantize(matrix, dtype)


def look_up(matrix: Matrix, rows: mx.array, dtype: mx.Dtype) -> mx.array | None:
    def trial() -> tuple[Any, Results]:
        top, few = _sample_of(matrix), mx.arange(0, 100, 7)
        return trellis.look_up(top, few, dtype), [reference.look_up(top, few, mx.float32)]

    result = _run(trellis.look_up(matrix, rows, dtype), trial)
    return result[0] if result else None


@functools.cache
def has_qqmm() -> bool:
    """Whether `mx.qqmm` multiplies in low precision. Before Blackwell, it only simulates that."""
    return is_cuda() and int(mx.device_info().get("compute_capability_major", 0)) >= 10


def linear(
    x: mx.array,
    matrix: Matrix,
    before: Prologue = None,
    rotation: Rotation | None = None,
    residual: mx.array | None = None,
) -> mx.array | None:
    rows = x.size // max(x.shape[-1], 1)
    few = rows <= _TRELLIS_UP_TO if matrix.trellis else is_cuda() and rows <= _MATVEC_UP_TO
    if few and (result := _matvec(x, matrix, before, rotation, residual)):
        return result[0]
    scheme = matrix.input_scheme
    native = scheme is not None and scheme.minifloat is not None and rows > 1 and has_qqmm()
    prepared = transform(x, before, rotation, scheme=None if native else scheme)
    if prepared is None:
        return None
    if scheme is not None and native:
        y = mx.qqmm(
            prepared.reshape(rows, -1), matrix.weight, matrix.parts["scales"], mode=scheme.mode
        )
        extras = (extra for extra in (matrix.bias, residual) if extra is not None)
        return sum(extras, y.reshape(*x.shape[:-1], -1))
    prompt = rows > _QUANTIZED_UP_TO or (rows > _MATVEC_UP_TO and x.shape[-2] > 1)
    if matrix.trellis or (is_cuda() and matrix.scheme is not None and prompt):
        matrix = Matrix(unpacked(matrix, x.dtype), bias=matrix.bias)
    return reference.linear(prepared, replace(matrix, input_scheme=None), residual=residual)


def expert_linear(
    x: mx.array, indices: mx.array, stack: Matrix, rotation: Rotation | None, ordered: bool
) -> mx.array | None:
    few = stack.trellis and x.shape[-2] == 1 and indices.size <= _TRELLIS_UP_TO * len(stack.weight)
    if few and (result := _expert_matvec(x, indices, stack, rotation)):
        return result[0]
    if (prepared := transform(x, rotation=rotation, scheme=stack.input_scheme)) is None:
        return None
    if stack.trellis:
        stack = Matrix(unpacked(stack, x.dtype), bias=stack.bias)
    return reference.expert_linear(
        prepared, indices, replace(stack, input_scheme=None), None, ordered
    )


@functools.lru_cache(maxsize=4)
def _one_offset(offset: int) -> mx.array:
    return mx.array([offset], mx.int32)  # every layer of a step asks for the same one


def _offsets(offset: int | mx.array) -> mx.array:
    return _one_offset(offset) if isinstance(offset, int) else offset.astype(mx.int32).reshape(-1)


def split_heads(qkv: mx.array, heads: Heads, offset: int | mx.array = 0) -> Results | None:
    offsets = _offsets(offset)

    def trial() -> tuple[Any, Results]:
        small = noise((2, 3, qkv.shape[-1]), qkv.dtype)
        starts = mx.array([5, 11] if offsets.size > 1 else [5])
        expected = reference.split_heads(small.astype(mx.float32), heads, starts.squeeze())
        return launches.split_heads(small, heads, starts), expected

    result = _run(launches.split_heads(qkv, heads, offsets), trial)
    return tuple(result) if result else None


def sweep(*arguments: Any) -> Results | None:
    *arrays, scheme = arguments

    def trial() -> tuple[Any, Results]:
        small = exact_sweep(5, arrays[0].shape[1], arrays[-1].shape[1])
        return launches.sweep(small, scheme), reference.sweep(*small, scheme)

    assert isinstance(scheme, Scheme)
    result = _run(launches.sweep(tuple(arrays), scheme), trial)
    return (*result[:2], result[2].astype(mx.int32)) if result else None


def trellis_sweep(*arguments: Any) -> Results | None:
    *arrays, words, window = arguments

    def trial() -> tuple[Any, Results]:
        small = exact_trellis_sweep(2, 2)
        launch = trellis.sweep(small, words, window)
        assert launch is not None
        return lambda: launch()[:2], reference.trellis_sweep(*small, words, window)

    result = _run(trellis.sweep(tuple(arrays), words, window), trial)
    return result[:2] if result else None


def attend_prefix(
    q: mx.array, keys: mx.array, values: mx.array, lengths: mx.array, scale: float
) -> mx.array:
    """One token's attention over the start of a cache's whole buffers."""

    def trial() -> tuple[Any, Results]:
        small = noise((1, *q.shape[1:]), q.dtype) / (scale * q.shape[3] ** 0.5)
        k, v = (noise((1, keys.shape[1], 140, q.shape[3]), q.dtype, seed) for seed in (1, 2))
        one, seen_k, seen_v = (x[:, :, :131].astype(mx.float32) for x in (small, k, v))
        expected = reference.attention(one, seen_k, seen_v, scale)
        return launches.attend(small, k, v, mx.array([131]), scale), [expected]

    if result := _run(launches.attend(q, keys, values, lengths, scale), trial):
        return result[0]
    return reference.attention(q, keys, values, scale, mx.arange(keys.shape[2]) < lengths)


def packed_attention(
    q: mx.array, keys: CachedTokens, values: CachedTokens, scale: float
) -> mx.array | None:
    def trial() -> tuple[Any, Results]:
        small = noise((1, *q.shape[1:]), q.dtype) / (scale * q.shape[3] ** 0.5)
        k, v = noisy_tokens(keys, 1), noisy_tokens(values, 2)
        launch = launches.attend_packed(small, k, v, mx.array([k.length]), scale)
        assert launch is not None
        expected = reference.packed_attention(small.astype(mx.float32), k, v, scale)
        return launches.join_parts(small, launch()), [expected]

    parts = _run(launches.attend_packed(q, keys, values, _offsets(keys.length), scale), trial)
    return launches.join_parts(q, parts)()[0] if parts else None


def _graphs(layer: DecoderLayer) -> tuple[Callable[..., Any], ...]:
    if "gpu" not in layer.memo:
        steps, scale = layer.steps, layer.scale  # not the layer, which its graphs would keep alive

        def attend_and_finish(x: mx.array, *heads: mx.array) -> mx.array:
            q, keys, values, lengths = heads
            return steps.after_cache(x, attend_prefix(q, keys, values, lengths, scale))

        parts = steps.before_cache, steps.after_cache, attend_and_finish
        layer.memo["gpu"] = tuple(map(inference_graph, parts))
    return layer.memo["gpu"]


def decode(layer: DecoderLayer, x: mx.array, mask: Mask, cache: Any) -> mx.array | None:
    """Replay the work on either side of the cache from compiled graphs, which skips the Python."""
    if layer.heads.rope is not None and layer.heads.frequencies is None:
        return None  # an unknown RoPE may need the offset as a number
    before_cache, after_cache, attend_and_finish = _graphs(layer)
    q, k, v = before_cache(x, _offsets(cache.offset))
    plain = type(cache) in (KVCache, RotatingKVCache) and mask is None and not layer.softcap
    if is_cuda() and plain and cache.size() * layer.heads.size < _ATTEND_UP_TO:
        length = cache.update_and_fetch(k, v)[0].shape[2]
        return attend_and_finish(x, q, cache.keys, cache.values, _offsets(length))
    return after_cache(x, layer.steps.attend(q, k, v, mask, cache))
