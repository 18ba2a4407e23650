"""The continuous parts of a quantized model, as offsets that start at zero and share one scale."""

import zlib
from collections.abc import Collection

import mlx.core as mx
import mlx.nn as nn

from .. import kernels
from ..models.building import Weights

# For each unit of offset, a vector changes by this share of itself, and a packed weight by a step.
_VECTOR_SHARE = 0.25


def _is_vector(module: nn.Module, name: str) -> bool:
    """A norm's gain, or a bias."""
    x = module.get(name)
    return isinstance(x, mx.array) and x.ndim == 1 and mx.issubdtype(x.dtype, mx.floating)


def _dithered(x: mx.array, dtype: mx.Dtype, name: str) -> mx.array:
    """`x` in `dtype`, right on average. Most moves are too small for the nearest value to show."""
    noise = mx.random.uniform(-0.5, 0.5, x.shape, key=mx.random.key(zlib.crc32(name.encode())))
    binade = (x.view(mx.int32) & 0x7F800000).view(mx.float32)
    return (x + noise * binade * mx.finfo(dtype).eps).astype(dtype)


class Tunable:
    """A model's affine scales and biases, and its vectors, among `names`. The codes stay."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self._modules = dict(model.named_modules())
        self._start: Weights = {}
        for path, module in sorted(self._modules.items()):
            own = [name for name in ("weight", "bias") if _is_vector(module, name)]
            own += ["scales", "biases"] if module.get("biases") is not None else []
            self._start |= {key: module[name] for name in own if (key := f"{path}.{name}") in names}

    def zeros(self) -> list[mx.array]:
        return [mx.zeros(x.shape) for x in self._start.values()]

    def tensors(
        self, offsets: list[mx.array], stored: dict[str, mx.Dtype] | None = None
    ) -> Weights:
        """The tensors that `offsets` give: in float32, or each in its `stored` dtype."""

        def cast(key: str, x: mx.array) -> mx.array:
            return x if stored is None else _dithered(x, stored[key], key)

        moved, result = dict(zip(self._start, offsets, strict=True)), {}
        for key, start in self._start.items():
            (path, _, name), start = key.rpartition("."), start.astype(mx.float32)
            if name == "scales":  # it stretches a group about its middle, which the bias moves
                middle, other = (2 ** self._modules[path].bits - 1) / 2, f"{path}.biases"
                result[key] = cast(key, start * (1 + moved[key] * (2 / middle)))
                shift = start * moved[other] + (start - result[key]) * middle
                result[other] = cast(other, self._start[other] + shift)
            elif name != "biases":
                result[key] = cast(key, start * (1 + _VECTOR_SHARE * moved[key]))
        return result

    def put(self, tensors: Weights) -> None:
        for key, x in tensors.items():
            path, _, name = key.rpartition(".")
            self._modules[path][name] = x.astype(kernels.compute_dtype(self._start[key].dtype))
