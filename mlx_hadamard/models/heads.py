"""Reads the layout of a decoder layer's attention heads from its modules."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import rope_utils

from ..kernels import Heads, Norm
from ..portable.rope import ExactRope
from .families import Family
from .layers import matrix_of


def norm_of(module: nn.Module, family: Family) -> Norm:
    if isinstance(module, nn.LayerNorm):
        return Norm(module.weight, module.eps, centred=True, shift=module.get("bias"))
    return Norm(1 + module.weight if family.unit_offset_norms else module.weight, module.eps)


def _describe_rope(rope: Any) -> tuple[mx.array | None, float]:
    """Radians per position and the magnitude, for the kinds of RoPE that are no more than that."""
    if getattr(rope, "traditional", False):
        return None, 1.0
    if isinstance(rope, ExactRope) and rope.steady_up_to == math.inf:
        return mx.array(rope.frequencies(1)), rope.magnitude()
    match type(rope):
        case nn.RoPE:
            exponents = mx.arange(0, rope.dims, 2, dtype=mx.float32) / rope.dims
            return rope.scale / rope.base**exponents, 1.0
        case rope_utils.Llama3RoPE | rope_utils.ProportionalRoPE:
            return 1 / rope._freqs, 1.0
        case rope_utils.YarnRoPE:
            return 1 / rope._freqs, rope.mscale
    return None, 1.0


def head_counts(attention: nn.Module, family: Family) -> tuple[int, int, int]:
    """The numbers of query and key heads, and the size of a head."""
    queries = getattr(attention, family.head_count)
    size = matrix_of(attention[family.attention.output]).shape[1] // queries
    rows = sum(matrix_of(attention[name]).shape[0] for name in family.attention.inputs)
    return queries, (rows // size - queries) // 2, size


def heads_of(attention: nn.Module, family: Family, counts: tuple[int, int, int] | None) -> Heads:
    """A plain family gives its `head_counts`, which an adapter would hide."""
    parts = 3
    if counts:
        queries, keys, size = counts
    else:
        queries, size = getattr(attention, family.head_count), attention.head_dim
        keys = getattr(attention, "n_kv_heads", None) or attention.num_key_value_heads
        parts = sum(name in attention for name in family.attention.inputs)
    query_norm, key_norm = (
        norm_of(attention[name], family) if name in attention else None
        for name in ("q_norm", "k_norm")
    )
    rope = getattr(attention, "rope", None)
    frequencies, magnitude = _describe_rope(rope)
    return Heads(
        queries,
        keys,
        size,
        interleaved=family.interleaved_heads,
        query_norm=query_norm,
        key_norm=key_norm,
        rope=rope,
        frequencies=frequencies,
        magnitude=magnitude,
        gated=family.values == "gated",
        parts=parts,
        values_normed=family.values == "normed",
    )
