"""The fast path: one decoder layer, for every family that has a description.

It replaces only the forward pass. The modules and their parameter names stay mlx-lm's.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import kernels
from ..errors import InputError
from ..kernels import Activation, Mask, Norm
from ..portable.attention import Windowed
from ..portable.layers import extend
from .decoder_layer import Forward, Steps, fastest
from .families import Family, family_of
from .heads import head_counts, heads_of, norm_of
from .projection import Activated, Projector, Separate, Step, merge
from .settings import text_config
from .snapshot import Snapshot
from .sublayers import speed_up

_ACTIVATIONS: dict[str, Any] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True)
class _Layout:
    family: Family
    activated: Activated
    heads: tuple[int, int, int]  # queries, keys, size


def _plan(layer: nn.Module, layout: _Layout, project: Projector) -> Steps:
    family = layout.family
    first, second = family.attention, family.mlp
    attention, mlp = layer[first.module], layer[second.module]

    def norm(name: str | None) -> Norm | None:
        return norm_of(layer[name], family) if name else None

    mlp_in: Step = Separate(norm(second.norm), [mlp])
    mlp_out = None
    if second.found_in(layer):
        mlp_in = project(norm(second.norm), [mlp[name] for name in second.inputs])
        mlp_out = layout.activated(project, mlp[second.output])
    return Steps(
        qkv=project(norm(first.norm), [attention[name] for name in first.inputs]),
        heads=heads_of(attention, family, *layout.heads),
        scale=attention.scale,
        softcap=getattr(attention, "attn_logit_softcapping", None) or 0.0,
        attention_out=project(None, [attention[first.output]]),
        attention_post_norm=norm(first.post_norm),
        parallel=getattr(layer, "use_parallel_residual", False),
        mlp_in=mlp_in,
        mlp_out=mlp_out,
        mlp_post_norm=norm(second.post_norm),
    )


class FastDecoderLayer(nn.Module):
    """Mixin for a described family's decoder layer."""

    _merged: Forward | None
    _steps: Steps | None
    _snapshot: Any
    _is_last: bool

    def _run(self, x: mx.array, mask: Mask, cache: Any, query_scale: mx.array | None) -> mx.array:
        if self._merged is not None and not self._snapshot.matches(self):
            self._merged = self._steps = self._snapshot = None
        attention = self[self._layout.family.attention.module]
        if isinstance(attention, Windowed):
            mask = attention.windowed(x, mask, cache)
        if self._merged is not None and query_scale is None:
            y = self._merged(x, mask, cache)
        else:
            y = (self._steps or _plan(self, self._layout, Separate))(x, mask, cache, query_scale)
        ends_step = self._is_last and cache is not None and x.shape[1] == 1
        return kernels.finish_step(y) if ends_step else y

    def __call__(self, x: mx.array, mask: Mask = None, cache: Any = None) -> mx.array:
        return self._run(x, mask, cache, None)


class _ScaledQueries(FastDecoderLayer):
    """Mixin for Ministral 3, whose queries grow beyond the context that it was first trained on."""

    def __call__(  # type: ignore[override]
        self, x: mx.array, scale: mx.array, mask: Mask = None, cache: Any = None
    ) -> mx.array:
        offset = 0 if cache is None else cache.offset
        longest = (offset if isinstance(offset, int) else cache.size()) + x.shape[1]
        all_one = longest <= self.self_attn.original_max_position_embeddings
        return self._run(x, mask, cache, None if all_one else scale)


def install_fast_path(model: nn.Module, config: dict[str, Any], merged: bool, gelu: str) -> None:
    """Speed up the decoder layers of `model`, if its family has a description.

    Merging reads the weights now. Without it they stay lazy, and each linear layer is still called.
    """
    family, settings = family_of(config), text_config(config)
    named = (settings.get(family.activation_key) or family.activation) if family else ""
    function = _ACTIVATIONS.get(named)
    if gelu == "mpsgraph" and function != "gelu_tanh":
        raise InputError(
            "--gelu mpsgraph is for a model with tanh GELU and a fast path, such as Gemma or "
            "GPT-2. Use --gelu mlx, the default."
        )
    if family is None or function is None:
        return
    activated = Activated(Activation(function, family.mlp.gated), gelu)
    for layer in model.layers:
        if not family.plain:
            for sublayer in family.sublayers(layer) if merged else ():
                speed_up(layer, sublayer, activated)
            continue
        heads = head_counts(layer[family.attention.module], family)
        extend(layer, _ScaledQueries if family.scaled_queries else FastDecoderLayer)
        layer._layout = _Layout(family, activated, heads)
        layer._is_last = merged and layer is model.layers[-1]
        layer._steps = _plan(layer, layer._layout, merge) if merged else None
        layer._merged = fastest(layer._steps) if merged else None
        layer._snapshot = Snapshot(layer) if merged else None
