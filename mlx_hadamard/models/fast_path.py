"""The fast path: one decoder layer, for every family that has a description.

It replaces only the forward pass. The modules and their parameter names stay mlx-lm's.
"""

import contextlib
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..errors import InputError
from ..kernels import Activation, AttendingLayer, Mask, RecurrentLayer, Visit, end_claim
from ..portable.attention import Windowed
from ..portable.layers import extend
from .decoder_layer import Steps
from .families import Family, family_of
from .heads import head_counts
from .planning import Planner, Unplannable
from .projection import Activated, Merger, Separate
from .settings import text_config
from .snapshot import Snapshot
from .sublayers import speed_up
from .whole_step import body_of, caught_up, decode_in_turn, gather_steps, gathering, in_prompt

_ACTIVATIONS: dict[str, Any] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class _Decodes(nn.Module):
    """Mixin for a described family's decoder layer, whose own code reads prompts."""

    _operand: AttendingLayer | RecurrentLayer | None = None
    _steps: Steps | None = None
    _head_counts: tuple[int, int, int] | None = None
    _snapshot: Snapshot | None = None

    def _decoding(self, x: mx.array, cache: Any) -> AttendingLayer | RecurrentLayer | None:
        """Every call of the layer asks this, since only a prompt notices an edit in place."""
        if self._snapshot is not None and not self._snapshot.matches(self, in_prompt(x, cache)):
            self._operand = self._steps = self._snapshot = None
        return self._operand if x.shape[1] == 1 else None

    def __call__(self, x: mx.array, mask: Mask = None, cache: Any = None) -> mx.array:
        operand = self._decoding(x, cache)
        if cache is None:
            operand = None
        elif isinstance(operand, RecurrentLayer):
            padded = cache.left_padding is not None or cache.lengths is not None
            operand = None if padded or mask is not None or cache.empty() else operand
        if operand is None:
            end_claim(cache)
            return super().__call__(caught_up(x), mask, cache)
        return decode_in_turn(self, Visit(operand, mask, cache), x)


class FastDecoderLayer(_Decodes):
    """Mixin for a plain family's decoder layer."""

    def _run(self, x: mx.array, mask: Mask, cache: Any, query_scale: mx.array | None) -> mx.array:
        attention, operand = self[self._family.attention.module], self._decoding(x, cache)
        if isinstance(attention, Windowed):
            mask = attention.windowed(x, mask, cache)
        if operand is not None and cache is not None:
            return decode_in_turn(self, Visit(operand, mask, cache, query_scale), x)
        steps = (
            self._steps or Planner(self, self._family, self._activated, Separate).for_any_length()
        )
        return steps(caught_up(x), mask, cache, query_scale)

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


class _SharesKeys(_Decodes):
    """Mixin for Gemma 4. A waiting layer passes on its visit, in place of its keys and values."""

    def __call__(  # type: ignore[override]
        self,
        x: mx.array,
        mask: Mask = None,
        cache: Any = None,
        per_layer_input: mx.array | None = None,
        shared_kv: Any = None,
        offset: Any = None,
    ) -> tuple[mx.array, Any, Any]:
        lender = shared_kv if isinstance(shared_kv, Visit) else None
        cached = lender or (cache is not None and shared_kv is None)
        complete = (per_layer_input is None) == (self.per_layer_input_gate is None)
        if (operand := self._decoding(x, cache)) and cached and complete and gathering():
            visit = Visit(operand, mask, cache, layer_input=per_layer_input, lender=lender)
            return decode_in_turn(self, visit, x), visit, None
        x = caught_up(x)
        end_claim(cache)
        if lender:
            shared_kv, offset = lender.seen[:2], lender.seen[2]
        own: Any = super(_Decodes, self).__call__
        return own(x, mask, cache, per_layer_input, shared_kv=shared_kv, offset=offset)


def _mixin(family: Family) -> type:
    if family.plain:
        return _ScaledQueries if family.scaled_queries else FastDecoderLayer
    return _SharesKeys if family.values == "normed" else _Decodes


def _merge(
    layer: nn.Module, family: Family, activated: Activated, decodes: bool, lends: bool
) -> None:
    planner = Planner(layer, family, activated, merge := Merger())
    if decodes:
        with contextlib.suppress(Unplannable):
            layer._operand = planner.for_one_token(lends).operand()
    if family.plain:
        layer._steps = planner.for_any_length()
    else:
        for sublayer in family.sublayers(layer):
            speed_up(layer, sublayer, activated, merge)
    layer._snapshot = Snapshot(layer)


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
    if family is None or function is None or not (merged or family.plain):
        return
    activated = Activated(Activation(function, family.mlp.gated), gelu)
    # MPSGraph waits for the GPU, so it cannot be compiled. A delta net's kernel knows only SiLU.
    decodes = gelu != "mpsgraph" and (family.plain or function == _ACTIVATIONS[family.activation])
    body, name = body_of(model)
    sources = getattr(body, "previous_kvs", ())
    lenders = {source for index, source in enumerate(sources) if source != index}
    for index, layer in enumerate(model.layers):
        extend(layer, _mixin(family))
        layer._family, layer._activated = family, activated
        if family.plain:
            vars(layer)["_head_counts"] = head_counts(layer[family.attention.module], family)
        if merged:
            _merge(layer, family, activated, decodes, index in lenders)
    if merged:
        gather_steps(body, name)
