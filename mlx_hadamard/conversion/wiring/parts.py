"""What a single part computes, found by running it on other weights."""

from collections.abc import Collection

import mlx.core as mx
import numpy as np

from ...models.hooks import borrowed
from ...models.layers import EXPERTS, LINEARS
from .probe import Change, Probe, agree, arrays_in, as_numpy, factors, mixing


def _output(probe: Probe, path: str, change: Change | None, **weights: np.ndarray) -> np.ndarray:
    """For the input that it had in the probe."""
    part, (_, (x, *others), kwargs) = probe.parts[path], probe.first_calls[path]
    with borrowed(part):
        part.update({name: mx.array(w, mx.float32) for name, w in weights.items() if name in part})
        x = mx.array(change(as_numpy(x)), mx.float32) if change else x
        results = arrays_in(part(x, *others, **kwargs))
        return np.concatenate([as_numpy(y) for y in results], axis=None)


def _weight_shape(probe: Probe, path: str) -> tuple[int, ...]:
    """Empty unless the part is called on a vector as wide as its weight, which only it reads."""
    part, call = probe.parts.get(path), probe.first_calls.get(path)
    if part is None or call is None or "weight" not in part or path in probe.read_directly:
        return ()
    x, shape = call.args[0] if call.args else None, part.weight.shape
    return shape if isinstance(x, mx.array) and x.shape[-1:] == shape[-1:] else ()


def is_matrix(probe: Probe, path: str, kinds: Collection[type] = (*LINEARS, *EXPERTS)) -> bool:
    return type(probe.parts.get(path)) in kinds and bool(_weight_shape(probe, path))


def rows_of(probe: Probe, path: str) -> int:
    return probe.parts[path].weight.shape[-2]


def width_of(probe: Probe, path: str) -> int:
    return probe.parts[path].weight.shape[-1]


def is_reader(probe: Probe, path: str) -> bool:
    """Whether it uses its input only as `x @ weight.T`, as many routers of their own class do."""
    if is_matrix(probe, path):
        return True
    shape = _weight_shape(probe, path)
    if len(shape) != 2 or "bias" in probe.parts[path] or probe.parts[path].weight.itemsize != 4:
        return False
    weight = np.random.default_rng(0).standard_normal(shape) / np.sqrt(shape[1])
    mix, scales = mixing(shape[1]), factors(shape[1])
    moved = _output(probe, path, lambda x: mix(x * scales), weight=mix(weight / scales))
    return agree(moved, _output(probe, path, None, weight=weight))


def gain_offset(probe: Probe, path: str) -> int | None:
    """0 or 1, if the part ends by multiplying with that plus its weight, and adding any bias."""
    if len(shape := _weight_shape(probe, path)) != 1:
        return None
    weight, zeros = factors(shape[0]), np.zeros(shape)
    bias = np.roll(weight, 1) if "bias" in probe.parts[path] else zeros
    found = _output(probe, path, None, weight=weight, bias=bias)
    for offset in 0, 1:
        plain = _output(probe, path, None, weight=zeros + 1 - offset, bias=zeros)
        if agree(found, (plain.reshape(-1, *shape) * (offset + weight) + bias).ravel()):
            return offset
    return None


def commutes(probe: Probe, norm: str, offset: int, mix: Change) -> bool:
    """Whether, without its gain and bias, it gives the mixed output for the mixed input."""
    zeros = np.zeros(width_of(probe, norm))
    mixed, plain = (
        _output(probe, norm, change, weight=zeros + 1 - offset, bias=zeros).reshape(-1, len(zeros))
        for change in (mix, None)
    )
    return agree(mixed, mix(plain))
