"""Gives a model packed caches, in the layers that can have them."""

import copy
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import CacheList, KVCache, make_prompt_cache

from .. import kernels
from ..errors import InputError, first_line
from .packed import UNPACKED, RotatedKVCache, group_size_for
from .probing import Probe, overheard
from .rewinding import leaves

_ERRORS = {2: 0.39, 3: 0.2, 4: 0.096, 8: 0.006}  # relative, of rounding normal values to these bits
CACHE_BITS = tuple(_ERRORS)
CacheBits = tuple[int, int]  # of keys, and of values

_ORDINARY = 4  # the largest magnification of a layer that gets just the bits that were asked for
_PROBED_TOKENS = 64
_COMMON_IDS = 2000  # vocabularies start with their frequent tokens


def cache_bits(
    kv_bits: int | None, key_bits: int | None, value_bits: int | None
) -> CacheBits | None:
    given = {"--kv-bits": kv_bits, "--key-bits": key_bits, "--value-bits": value_bits}
    for name, bits in given.items():
        if bits is not None and bits not in CACHE_BITS:
            raise InputError(f"{name} must be 2, 3, 4 or 8, not {bits!r}.")
    keys, values = key_bits or kv_bits, value_bits or kv_bits
    if keys and values:
        return int(keys), int(values)
    if keys or values:
        raise InputError("Give the bits of both keys and values, or --kv-bits for the other.")
    return None


def _packable(cache: Any) -> bool:
    """Sliding windows and recurrent states do not grow with the text, and are left as they are."""
    if type(cache) is not KVCache or cache.empty():
        return False
    return all(group_size_for(x.shape[3]) for x in (cache.keys, cache.values))


def _replaced(caches: list[Any], others: Iterable[Any]) -> list[Any]:
    """New caches like `caches`, with `others` for the leaves, except where one is None."""
    remaining = iter(others)

    def fresh(cache: Any) -> Any:
        if isinstance(cache, CacheList):
            return CacheList(*map(fresh, cache.caches))
        other = next(remaining)
        return copy.deepcopy(cache) if other is None else other

    return list(map(fresh, caches))


@dataclass(frozen=True)
class PackedCaches:
    """A model's `make_cache`."""

    plain: list[Any]  # the architecture's own caches, never used
    bits: list[CacheBits | None]  # for each of their leaves

    def __call__(self) -> list[Any]:
        return _replaced(self.plain, (bits and RotatedKVCache(*bits) for bits in self.bits))


def _widened(bits: int, magnification: float | None) -> int:
    """The fewest bits that keep scores as exact as an ordinary layer's are at `bits`, or at 4."""
    if magnification is None:
        return max(CACHE_BITS)
    allowed = _ORDINARY * _ERRORS[min(bits, 4)]
    enough = (n for n in CACHE_BITS if n >= bits and magnification * _ERRORS[n] <= allowed)
    return next(enough, UNPACKED)


def _layer_bits(asked: CacheBits, probe: Probe) -> CacheBits:
    magnification = probe.magnification()
    keys = _widened(asked[0], magnification)
    return keys, _widened(asked[1], magnification) if probe.latent else asked[1]


def _probes(model: nn.Module, plain: list[Any], packable: list[bool], ids: int) -> list[Any]:
    """For each packable leaf, a probe that has read the same seeded tokens below `ids`."""
    probes = [Probe() if each else None for each in packable]
    tokens = np.random.default_rng(0).integers(min(ids, _COMMON_IDS), size=(1, _PROBED_TOKENS))
    with overheard([probe for probe in probes if probe is not None]):
        model(mx.array(tokens, mx.int32), cache=_replaced(plain, probes))
    return probes


def pack_caches(model: nn.Module, bits: CacheBits) -> None:
    """`bits` are the least: a layer whose queries are large gets wider keys."""
    plain, tried = make_prompt_cache(model), make_prompt_cache(model)
    tokens = mx.zeros((1, 2), mx.int32)
    with kernels.reference_only():  # lazily: only the shapes are wanted
        ids = model(tokens, cache=tried).shape[-1]
        packable = list(map(_packable, leaves(tried)))
        try:
            model(tokens, cache=PackedCaches(plain, [bits if x else None for x in packable])())
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"This architecture reaches into its cache, so leave out --kv-bits: "
                f"{first_line(error)}"
            ) from None
    if not any(packable):
        warnings.warn(
            "The cache stays as it is: no layer has full attention with heads that are a "
            "multiple of 32 wide.",
            stacklevel=1,
        )
        return
    probes = _probes(model, plain, packable, ids)
    chosen = [None if probe is None else _layer_bits(bits, probe) for probe in probes]
    if all(each is None or UNPACKED in each for each in chosen):
        warnings.warn(
            "The cache stays as it is: this model's queries are so large that even 8-bit keys "
            "would change its answers.",
            stacklevel=1,
        )
    else:
        model.make_cache = PackedCaches(plain, chosen)
