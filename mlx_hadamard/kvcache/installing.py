"""Gives a model packed caches, in the layers that can have them."""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import CacheList, KVCache, make_prompt_cache

from .. import kernels
from ..errors import InputError, first_line
from .cache import RotatedKVCache, group_size_for

CACHE_BITS = (2, 3, 4, 8)
CacheBits = tuple[int, int]  # of keys, and of values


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


def leaves(caches: Any) -> Iterator[Any]:
    for cache in caches:
        yield from leaves(cache.caches) if isinstance(cache, CacheList) else [cache]


def _packable(cache: Any) -> bool:
    """Sliding windows and recurrent states do not grow with the text, and are left as they are."""
    if type(cache) is not KVCache or cache.empty():
        return False
    return all(group_size_for(x.shape[3]) for x in (cache.keys, cache.values))


@dataclass(frozen=True)
class PackedCaches:
    """A model's `make_cache`."""

    plain: list[Any]  # the architecture's own caches, never used
    packable: list[bool]  # for each of their leaves
    bits: CacheBits

    def __call__(self) -> list[Any]:
        packable = iter(self.packable)

        def fresh(cache: Any) -> Any:
            if isinstance(cache, CacheList):
                return CacheList(*map(fresh, cache.caches))
            return RotatedKVCache(*self.bits) if next(packable) else copy.deepcopy(cache)

        return list(map(fresh, self.plain))


def pack_caches(model: nn.Module, bits: CacheBits) -> None:
    tried, tokens = make_prompt_cache(model), mx.zeros((1, 2), mx.int32)
    with kernels.reference_only():  # lazily: only the shapes are wanted
        model(tokens, cache=tried)
        packable = list(map(_packable, leaves(tried)))
        make_cache = PackedCaches(make_prompt_cache(model), packable, bits)
        try:
            model(tokens, cache=make_cache())
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"This architecture reaches into its cache, so leave out --kv-bits: "
                f"{first_line(error)}"
            ) from None
    if any(packable):
        model.make_cache = make_cache
    else:
        warnings.warn(
            "The cache stays as it is: no layer has full attention with heads that are a "
            "multiple of 32 wide.",
            stacklevel=1,
        )
