"""Puts the chunked delta rule into mlx-lm's own layers, wherever they would loop over tokens."""

import functools
import types

import mlx.nn as nn

from .. import compat
from ..kernels.delta_rule import gated_delta_update

_UPDATE = "gated_delta_update"


@functools.cache
def _chunked_class(kind: type) -> type:
    """`kind`, with a copy of mlx-lm's own code that has the chunks in place of its loop.

    So its gates, its choice of Metal's kernel and every other model in the process stay mlx-lm's.
    """
    owner = next((x for x in kind.__mro__ if x.__module__.startswith("mlx_lm.models.")), object)
    methods = {
        name: compat.rebound(x, **{_UPDATE: gated_delta_update})
        for name, x in vars(owner).items()
        if isinstance(x, types.FunctionType) and _UPDATE in x.__code__.co_names
    }
    if not methods:
        return kind
    chunked = type(owner.__name__, (owner,), methods)
    return chunked if kind is owner else type(kind.__name__, (kind, chunked), {})  # below mixins


def chunk_delta_rules(model: nn.Module) -> None:
    for module in model.modules():
        if "A_log" in module:
            module.__class__ = _chunked_class(type(module))  # type: ignore[arg-type]
