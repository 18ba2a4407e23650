"""A decoder layer for one new token of each sequence, in as few launches as can be.

On CUDA that is one chain, which writes to the cache in place. Whatever has no kernel that a chain
can hold, such as dense weights or a mixture of experts, is replayed from a compiled graph.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import BatchKVCache, BatchRotatingKVCache, KVCache, RotatingKVCache

from .. import appending, reference
from ..operands import DecoderLayer, Mask, Norm, Projection
from ..selfcheck import Results, trusted
from ..tracing import inference_graph
from . import checked, launches
from .attend import VARYING, Reading, attend_new
from .chain import THREADS, Chain, fresh_counters
from .jit import Launch, is_cuda, one_by_one

_LONG = 1 << 17  # cached values of one head, beyond which it is worth another link to share it out
# For each kind of cache, the attribute that says where it writes next.
_POSITIONS = {
    KVCache: "offset",
    BatchKVCache: "_idx",
    RotatingKVCache: "_idx",
    BatchRotatingKVCache: "_idx",
}
_TRIAL = {"written": 137, "length": 138, "capacity": 144, "offset": 137, "mask_stride": 138}


class _Step(NamedTuple):
    """All that a chain depends on, besides the layer."""

    shape: tuple[int, ...]
    dtype: mx.Dtype
    long: bool
    masked: bool
    offset_per_row: bool
    ring: int  # the size of a sliding window's cache that is full, or 0


class _Graphs(NamedTuple):
    project: Callable[..., Any]
    before_cache: Callable[..., Any]
    after_cache: Callable[..., Any]


def _graphs(layer: DecoderLayer) -> _Graphs:
    if "graphs" not in layer.memo:
        steps = layer.steps  # not the layer, which its graphs would keep alive
        parts: tuple[Any, ...] = steps.project, steps.before_cache, steps.after_cache
        layer.memo["graphs"] = _Graphs(*map(inference_graph, parts))
    return layer.memo["graphs"]


def _noise(shape: tuple[int, ...], dtype: mx.Dtype = mx.float32, seed: int = 0) -> mx.array:
    """It is lazy: most layers need only its shape, since an earlier one has had the same trial."""
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)


def _noisy_reading(layer: DecoderLayer, step: _Step) -> tuple[Reading, dict[str, int]]:
    batch, heads, scalars = step.shape[0], layer.heads, _TRIAL
    if step.ring:
        scalars = _TRIAL | dict.fromkeys(("length", "capacity", "mask_stride"), step.ring)
        scalars["written"] = step.ring // 2
    shape = batch, heads.keys, scalars["capacity"], heads.size
    mask = _noise((batch, 1, 1, scalars["length"])) > -1
    mask[..., scalars["written"]] = True
    reading = Reading(
        keys=_noise(shape, step.dtype, 1) / (layer.scale * heads.size**0.5),
        values=_noise(shape, step.dtype, 2),
        mask=mask if step.masked else None,
        offsets=mx.arange(5, 5 + batch) if step.offset_per_row else None,
    )
    return reading, scalars


def _attention(
    layer: DecoderLayer, step: _Step, qkv: mx.array, reading: Reading, scalars: dict[str, int]
) -> checked.Launches | None:
    def launch(qkv: mx.array, reading: Reading) -> list[Launch] | None:
        return attend_new(
            qkv,
            layer.heads,
            reading,
            scale=layer.scale,
            softcap=layer.softcap,
            long=step.long,
            renewed=step.ring > 0,
            scalars=scalars,
        )

    def trial() -> tuple[list[Launch] | None, Results]:
        small, (own, _) = _noise(qkv.shape, qkv.dtype), _noisy_reading(layer, step)
        offset = scalars["offset"] if own.offsets is None else own.offsets
        q, *new = reference.split_heads(small.astype(mx.float32), layer.heads, offset)
        seen = [x[:, :, : scalars["length"]].astype(mx.float32) * 1 for x in own[:2]]
        for old, x in zip(seen, new, strict=True):
            old[:, :, scalars["written"], None] = x
        expected = reference.attention(q, seen[0], seen[1], layer.scale, own.mask, layer.softcap)
        mx.eval(expected)  # before the kernel writes to the cache
        return launch(small, own), [expected]

    return checked.checked(launch(qkv, reading), trial)


class _Unchainable(Exception):
    pass


@dataclass(frozen=True)
class _Links:
    launches: list[Launch]

    def add(self, more: checked.Launches | None) -> mx.array:
        if not more or any(launch.constants["THREADS"] != THREADS for launch in more):
            raise _Unchainable
        self.launches.extend(more)
        return more[-1].promised[0]

    def project(self, step: Projection, x: mx.array, residual: mx.array | None = None) -> mx.array:
        found = checked.linear(x, step.matrix, step.before, step.rotation, residual)
        return self.add(found if found and found[-1].file == "product.cu" else None)

    def added(self, stream: mx.array, step: Projection, x: mx.array, norm: Norm | None) -> mx.array:
        if norm is None:
            return self.project(step, x, stream)
        return self.add(checked.transform(self.project(step, x), norm, residual=stream))


def _chain(layer: DecoderLayer, step: _Step, whole: bool) -> Chain | None:
    """The `whole` layer, or only its attention, from q, k and v."""
    heads, links = layer.heads, _Links([])
    width = step.shape[2] if whole else (heads.queries + 2 * heads.keys) * heads.size
    x, (reading, scalars) = (
        _noise((*step.shape[:2], width), step.dtype),
        _noisy_reading(layer, step),
    )
    try:
        qkv = links.project(layer.projections[0], x) if whole else x
        first = len(links.launches)
        y = links.add(_attention(layer, step, qkv, reading, scalars))
        if whole:
            _, attention_out, mlp_in, mlp_out = layer.projections
            h = links.added(x, attention_out, y, layer.attention_post_norm)
            wide = links.project(mlp_in, x if layer.parallel else h)
            y = links.added(h, mlp_out, wide, layer.mlp_post_norm)
    except _Unchainable:
        return None
    promised, count = links.launches[first].promised, 2 * bool(step.ring) + step.offset_per_row
    given = [x, *reading.arrays]
    chain = Chain(links.launches, given, [y, *promised[len(promised) - count :]], VARYING)

    def trial() -> tuple[Results, Results]:
        mx.eval(found := chain(given, fresh_counters(), **scalars)[:1])
        return found, one_by_one(links.launches)[:1]

    return chain if trusted("chain", chain.code, trial) else None


def _plan(layer: DecoderLayer, step: _Step) -> tuple[Chain | None, bool]:
    if step not in layer.memo:
        whole = _chain(layer, step, True) if layer.projections else None
        layer.memo[step] = (whole, True) if whole else (_chain(layer, step, False), False)
    return layer.memo[step]


def _step_of(layer: DecoderLayer, x: mx.array, mask: Mask, cache: Any) -> _Step | None:
    kind, heads = type(cache), layer.heads
    if kind not in _POSITIONS or not x.size or (keys := cache.keys) is None:
        return None
    batch, shape, values, offset = len(x), keys.shape, cache.values, cache.offset
    if shape != values.shape or shape != (batch, heads.keys, shape[2], heads.size):
        return None
    if not x.dtype == keys.dtype == values.dtype:
        return None
    if mask is not None:
        boolean = isinstance(mask, mx.array) and mask.dtype == mx.bool_
        if not boolean or (mask.shape[:-1] != (batch, 1, 1) and mask.size != mask.shape[-1]):  # type: ignore[union-attr]
            return None
    per_row = not isinstance(offset, int)
    if per_row and (offset.shape != (batch,) or offset.dtype != mx.int32):
        return None
    full = kind is RotatingKVCache and cache.max_size == shape[2] <= offset
    long = cache.size() * heads.size > _LONG
    return _Step(x.shape, x.dtype, long, mask is not None, per_row, shape[2] if full else 0)


def _reserve(cache: Any, step: _Step) -> tuple[int, int, mx.array]:
    """Advance the cache past a slot that a kernel may fill. Gives that, the length and counters."""
    name = _POSITIONS[type(cache)]
    written = getattr(cache, name)
    claim = appending.claimed(cache, written)
    if step.ring:  # the kernel makes new buffers
        written = cache.keep if written == step.ring else written
        length = step.ring
    elif claim and written < cache.keys.shape[2] and type(cache) is not BatchRotatingKVCache:
        length = written + 1
    else:
        blank = mx.zeros((*cache.keys.shape[:2], 1, cache.keys.shape[3]), step.dtype)
        length = appending.update_and_fetch(cache, blank, -blank)[0].shape[2]
        cache.keys, cache.values = mx.contiguous(cache.keys), mx.contiguous(cache.values)
        return getattr(cache, name) - 1, length, claim.extra if claim else fresh_counters()
    if not step.offset_per_row:
        cache.offset += 1
    setattr(cache, name, written + 1)
    return written, length, claim.extra if claim else fresh_counters()


def _through(chain: Chain, step: _Step, x: mx.array, mask: Any, cache: Any) -> mx.array:
    offset = cache.offset
    written, length, counters = _reserve(cache, step)
    given, stride = [x, cache.keys, cache.values], 0
    if step.masked:
        given.append(
            mask if mask.shape[-1] == length else mx.broadcast_to(mask, (*mask.shape[:-1], length))
        )
        stride = length if given[-1].size > length else 0
    y, *replaced, counters = chain(
        [*given, offset] if step.offset_per_row else given,
        counters,
        written=written,
        length=length,
        capacity=cache.keys.shape[2],
        offset=0 if step.offset_per_row else offset,
        mask_stride=stride,
    )
    if step.offset_per_row:
        cache.offset = replaced.pop()
    cache.keys, cache.values = replaced or mx.depends(given[1:3], [y])
    appending.claim(cache, written + 1, counters)
    return y


def decode(layer: DecoderLayer, x: mx.array, mask: Mask, cache: Any) -> mx.array | None:
    if layer.heads.rope is not None and layer.heads.frequencies is None:
        return None  # an unknown RoPE may need the offset as a number
    step = _step_of(layer, x, mask, cache) if is_cuda() else None
    chain, whole = _plan(layer, step) if step else (None, False)
    if step and chain and whole:
        return _through(chain, step, x, mask, cache)
    graphs = _graphs(layer)
    if step and chain:
        return graphs.after_cache(x, _through(chain, step, graphs.project(x), mask, cache))
    q, k, v = graphs.before_cache(x, launches.offsets_of(cache.offset))
    return graphs.after_cache(x, layer.steps.attend(q, k, v, mask, cache))


def finish_step(y: mx.array) -> mx.array:
    """MLX orders the kernels of one CUDA graph by their outputs, and knows nothing of a write in
    place. So a step's graph is closed before anything else can read the cache."""
    if is_cuda():
        mx.async_eval(y)
    return y
