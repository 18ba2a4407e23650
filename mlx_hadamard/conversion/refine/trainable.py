"""The continuous parts of a quantized model, as offsets that start at zero and share one scale."""

import zlib
from collections.abc import Collection
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from ... import kernels
from ...checkpoint.building import Weights
from ...quant.codecs.registry import codec_of, scheme_of

# For each unit of offset, a vector changes by this share of itself, and a packed weight by a step.
_VECTOR_SHARE = 0.25
_VECTORS = ("weight", "bias")


def _is_vector(module: nn.Module, name: str) -> bool:
    """A norm's gain, or a bias."""
    x = module.get(name)
    return isinstance(x, mx.array) and x.ndim == 1 and mx.issubdtype(x.dtype, mx.floating)


def _dithered(x: mx.array, dtype: mx.Dtype, name: str) -> mx.array:
    """`x` in `dtype`, right on average. Most moves are too small for the nearest value to show."""
    noise = mx.random.uniform(-0.5, 0.5, x.shape, key=mx.random.key(zlib.crc32(name.encode())))
    binade = (x.view(mx.int32) & 0x7F800000).view(mx.float32)
    return (x + noise * binade * mx.finfo(dtype).eps).astype(dtype)


class Trainable:
    """What each codec lets train, and the model's vectors, among `names`. The codes stay."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self._modules = dict(model.named_modules())
        self._start: dict[str, Weights] = {}  # by the path of a module, and the tensor's own name
        for path, module in sorted(self._modules.items()):
            own = [name for name in _VECTORS if _is_vector(module, name)]
            own += codec_of(scheme).capabilities.trained if (scheme := scheme_of(module)) else ()
            self._start[path] = {name: module[name] for name in own if f"{path}.{name}" in names}

    def zeros(self) -> list[mx.array]:
        return [mx.zeros(x.shape) for start in self._start.values() for x in start.values()]

    def tensors(
        self, offsets: list[mx.array], stored: dict[str, mx.Dtype] | None = None
    ) -> Weights:
        """The tensors that `offsets` give: in float32, or each in its `stored` dtype."""

        def store(path: str, name: str, x: mx.array) -> mx.array:
            key = f"{path}.{name}"
            return x if stored is None else _dithered(x, stored[key], key)

        remaining = iter(offsets)
        result: Weights = {}
        for path, start in self._start.items():
            own = {name: next(remaining) for name in start}
            moved = {
                name: store(path, name, x.astype(mx.float32) * (1 + _VECTOR_SHARE * own[name]))
                for name, x in start.items()
                if name in _VECTORS
            }
            if len(moved) < len(start) and (scheme := scheme_of(self._modules[path])):
                moved |= codec_of(scheme).moved(start, own, partial(store, path))
            result |= {f"{path}.{name}": x for name, x in moved.items()}
        return result

    def put(self, tensors: Weights) -> None:
        for key, x in tensors.items():
            path, _, name = key.rpartition(".")
            dtype = kernels.compute_dtype(self._start[path][name].dtype)
            self._modules[path][name] = x.astype(dtype)
