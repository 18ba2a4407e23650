"""Compiles a described family into a program, and runs that while the model is what it was.

Only the language model's own class is replaced. Its modules and their names stay mlx-lm's. A linear
layer that is replaced, wrapped or patched is called by the program. If that happens to any other
module of a decoder layer, mlx-lm's forward pass runs.
"""

import functools
import inspect
import logging
import operator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import backends, kernels
from ..cache import dense
from ..kernels import Activation, Mask
from ..model_file.corrections.attention import Windowed
from ..model_file.corrections.long_rope import RereadsText
from ..model_file.layers import combined, extend
from ..program import interpreter, ops
from ..program.pools import pooled
from .baseline import Baseline
from .builder import LayerBuilder, norm_of
from .family import Family, Unsupported, assume
from .layers import arrays_within, evaluate_derived_arrays, is_linear, is_unpatched, table_behind
from .stacking import Stacks

_log = logging.getLogger(__name__)


def _window(family: Family, body: nn.Module, index: int) -> int | None:
    attention = body[family.layers][index].get(family.attention.module)
    return attention.window if isinstance(attention, Windowed) else family.window(body, index)


def _in_layers(model: nn.Module, family: Family) -> dict[str, nn.Module]:
    modules = model.model.named_modules()
    return {path: module for path, module in modules if path.startswith(f"{family.layers}.")}


class Compiled:
    """A model's program. It holds no reference to the model, which would be a cycle."""

    def __init__(
        self, model: nn.Module, family: Family, activation: Activation, mpsgraph: bool
    ) -> None:
        self._family, self._activation, self._mpsgraph = family, activation, mpsgraph
        self.keeps_hidden = False
        self.hidden: mx.array | None = None
        self._stacks, self._depth = Stacks(), len(model.model[family.layers])
        inside = _in_layers(model, family).items()
        self._kinds = {path: type(x) for path, x in inside if not is_linear(x)}
        self._kinds[""] = type(model.model)
        self._last_norm = type(model.model[family.final_norm])
        self._compile(model)
        self._stacks.closed = True

    def _check_structure(self, model: nn.Module) -> None:
        modules = dict(model.model.named_modules())
        same = all(type(modules.get(path)) is kind for path, kind in self._kinds.items())
        assume(same, "only linear layers are replaced")
        assume(len(model.model[self._family.layers]) == self._depth, "no layer is added")
        stock = all(map(is_unpatched, {*self._kinds.values(), _below_program(type(model))}))
        assume(stock, "no module's code is patched")
        sharded = nn.layers.distributed.__name__
        assume(all(type(x).__module__ != sharded for x in modules.values()), "nothing is sharded")

    def take_hidden(self) -> mx.array | None:
        """What the head read in the last call, if that ran the program with `keeps_hidden`."""
        hidden, self.hidden = self.hidden, None
        return hidden

    def _program(self, model: nn.Module) -> ops.Program:
        self._check_structure(model)
        family, body, layers = self._family, model.model, []
        sources = [family.kv_source(body, index) for index in range(self._depth)]
        for index, module in enumerate(body[family.layers]):
            builder = LayerBuilder(module, family, self._activation, self._stacks, self._mpsgraph)
            family.wire(builder)
            window = _window(family, body, index)
            layer = ops.Layer((*builder.instructions,), window, sources[index], index in sources)
            if not self._stacks.closed and layer.traceable and backends.takes_pools():
                layer = replace(layer, pool=pooled(arrays_within(layer.instructions)))
            self._stacks.settle()
            layers.append(layer)
        embedding, linear = family.embedding(body), model.get(family.head) or body.get(family.head)
        norm = body[family.final_norm]
        plain = type(norm) is self._last_norm and is_unpatched(type(norm))
        head = ops.Head(
            norm=norm,
            plain_norm=norm_of(norm, family) if plain else None,
            linear=embedding.table if linear is None else linear,
            tied=linear is None,
            softcap=family.softcap(model),
        )
        return ops.Program(embedding, tuple(layers), head)

    def _compile(self, model: nn.Module) -> None:
        self.program: ops.Program | None = None
        try:
            self.program = self._program(model)
        except Unsupported as error:
            _log.info("mlx-lm's forward pass runs. %s", error)
            self._stacks.settle()
        evaluate_derived_arrays(self.program, model)
        self._children, self._call = [*model.values()], _below_program(type(model)).__call__
        body, inside = model.model, _in_layers(model, self._family).values()
        self._baseline = Baseline([body, body[self._family.final_norm], *inside])

    def current(self, model: nn.Module, edits: bool = True) -> ops.Program | None:
        """The program of the model as it is now, if it has one."""
        baseline, children = self._baseline, model.values()
        same = len(children) == len(self._children) and all(
            map(operator.is_, children, self._children)
        )
        same = same and _below_program(type(model)).__call__ is self._call
        if not (same and baseline.same_arrays(edits) and baseline.same_code()):
            if kernels.transforming():  # the new arrays are traced, and the old may come back
                return None
            baseline.edits.lay_out()
            self._stacks.drop_changed()
            self._compile(model)
        return self.program


def _starts_text(cache: Any) -> bool:
    """A cache that was trimmed to nothing is not `empty`, and a recurrent one has no offset."""
    offset = getattr(cache, "offset", None)
    return offset == 0 if isinstance(offset, int) else not hasattr(cache, "empty") or cache.empty()


class _RunsProgram(nn.Module):
    """Mixin for a language model."""

    compiled: Compiled

    def __call__(
        self, inputs: mx.array, cache: Any = None, input_embeddings: Any = None, **others: Any
    ) -> mx.array:
        usual = inputs is not None and all(value is None for value in others.values())
        prompt = not usual or not cache or inputs.shape[-1] != 1 or _starts_text(cache[0])
        if usual and (program := self.compiled.current(self, edits=prompt)):
            head = program.head
            norm, table = head.plain_norm, table_behind(head.product)
            call = interpreter.HeadCall(norm, table) if norm and table else None
            hidden = interpreter.hidden_states(
                program, inputs, cache, input_embeddings, backends.run_layers, call
            )
            keeps = self.compiled.keeps_hidden
            normed = head.norm(hidden) if keeps or not call else hidden
            self.compiled.hidden = normed if keeps else None
            return interpreter.capped(head, call.result(hidden) if call else head.product(normed))
        for each in cache or ():
            if each is not None:
                dense.release(each)
        given = {} if input_embeddings is None else {"input_embeddings": input_embeddings}
        return super().__call__(inputs, cache=cache, **given, **others)


def _with_program(kind: Any) -> type:
    """LongRoPE's correction calls the model again to read a text anew, so it stays on top."""
    if RereadsText in kind.__mro__:
        mixin, base = kind.__bases__
        return combined(mixin, _with_program(base))
    return combined(_RunsProgram, kind)


def _below_program(kind: type) -> type:
    """The class whose code the program stands for."""
    return kind.__mro__[kind.__mro__.index(_RunsProgram) + 1]


def language_model(model: nn.Module) -> nn.Module:
    return model.get("language_model", model)


def install_program(
    model: nn.Module, family: Family, activation: Activation, mpsgraph: bool
) -> None:
    """This reads the weights."""
    text = language_model(model)
    if not isinstance(text, _RunsProgram):
        text.__class__ = _with_program(type(text))
    text.compiled = Compiled(text, family, activation, mpsgraph)


def program_of(model: nn.Module) -> ops.Program | None:
    """None if mlx-lm's forward pass runs the model."""
    text = language_model(model)
    return text.compiled.current(text) if isinstance(text, _RunsProgram) else None


class _Interpreted(nn.Module):
    """Mixin for a plain family's decoder layer, in a model that is run a layer at a time."""

    wiring: functools.partial[LayerBuilder]

    def __call__(self, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        given = inspect.signature(super().__call__).bind(x, *args, **kwargs).arguments
        mask: Mask = given.get("mask")
        builder, cache = self.wiring(self), given.get("cache")
        builder.family.wire(builder)
        if isinstance(attention := self[builder.family.attention.module], Windowed):
            mask = attention.windowed(x, mask, cache)
        layer = ops.Layer(tuple(builder.instructions))
        return interpreter.run_layer(
            interpreter.LayerCall(layer, mask, cache, given.get("attn_scale")), x
        )


def interpret_layers(model: nn.Module, family: Family, activation: Activation) -> None:
    """For conversion, which hooks each layer and each linear, and leaves the weights lazy.

    On a CPU, mlx-lm's own attention and activations would take most of its time.
    """
    for layer in model.layers:
        extend(layer, _Interpreted)
        layer.wiring = functools.partial(LayerBuilder, family=family, activation=activation)
