"""The layers for a few new tokens of each sequence, in as few launches as can be.

That is one megakernel, which writes to the caches in place. A layer with an operation that it has
no instruction for runs as compiled graphs, around a megakernel of only its attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from ...cache.dense import Claim
from ...kernels.gpu.attend import CacheAccess
from ...kernels.selfcheck import noise, trusted
from ...program import ops
from ...program.interpreter import HeadCall, LayerCall, after_mixer, before_mixer, run_layer
from .. import graphs
from . import instructions
from .bindings import PLAIN, Bindings, access_of, claim_of
from .instructions import Form, Lowered, form_of
from .megakernel import MOST_PARAMETERS, Megakernel

_MOST_LAYERS = MOST_PARAMETERS // 64


@dataclass(slots=True)
class _Ready:
    call: LayerCall
    access: CacheAccess | None  # None for a recurrent layer
    lowered: Lowered
    claim: Claim | None


def _ready(call: LayerCall, form: Form, whole: bool = True) -> _Ready | None:
    layer, access, claim = call.layer, None, None
    if isinstance(layer.mixer, ops.Attend):
        claim = claim_of(call, (attention := layer.mixer.attention).heads, form)
        if (access := PLAIN if claim else access_of(call, attention, form)) is None:
            return None
    elif (call.cache[0].dtype, call.cache[1].dtype) != (form.dtype, mx.float32):
        return None
    if (extra := call.layer_input) is not None:
        if extra.dtype != form.dtype:
            return None
        form = form_of(form, extra)
    try:
        lowered = layer.memo[key := (form, access, whole)]
    except KeyError:
        if access:
            lowered = layer.memo[key] = instructions.attending(layer, form, access, whole)
        else:
            lowered = layer.memo[key] = instructions.recurrent(layer, form, call.cache.cache)
    return lowered and _Ready(call, access, lowered, claim)


def _head(call: HeadCall, form: Form) -> Lowered | None:
    if (key := (form, call.norm)) not in (memo := call.table.memo):
        memo[key] = instructions.head(call.table, call.norm, form)
    return memo[key]


def _joined(run: Sequence[_Ready], head: Lowered | None) -> Megakernel | None:
    by_call = {each.call: each.lowered for each in run}
    given, results, y = [run[0].lowered.x], [run[-1].lowered.y], None
    same: dict[int, mx.array] = {}
    for call, lowered in by_call.items():
        if y is not None:
            same[id(lowered.x)] = y
        if call.kv_source:
            source = by_call[call.kv_source]
            buffers = source.results[:2] if len(source.results) > 1 else source.given[:2]
            same |= zip(map(id, lowered.given), buffers, strict=False)
        given += lowered.given[2:] if call.kv_source else lowered.given
        results += lowered.results
        y = lowered.y
    launches = [launch for each in run for launch in each.lowered.launches]
    pools = [each.call.layer.pool for each in run if each.call.layer.pool]
    if head:
        same[id(head.x)] = results[0]
        launches, results = launches + head.launches, results + head.results
    kernel = Megakernel(launches, given, results, same, pools)

    def trial() -> tuple[list[mx.array], list[mx.array]]:
        arrays = [noise(given[0].shape, given[0].dtype)]
        for call, lowered in by_call.items():
            arrays += lowered.noisy()[2 if call.kv_source else 0 :]
        return kernel.beside_its_launches(arrays)

    return kernel if trusted("megakernel", kernel.code, trial) else None


def _through_megakernel(run: Sequence[_Ready], x: mx.array, whole: bool = True) -> mx.array | None:
    asked = run[-1].call.head if whole else None
    head = _head(asked, form_of(x)) if asked else None
    memo, key = run[0].call.layer.memo, (bool(head), *[each.lowered for each in run])
    if (found := memo.get(key)) is None or found[0] is not head:  # an old head's weights may go
        found = memo[key] = head, _joined(run, head)
    if (kernel := found[1]) is None:
        return None
    bound = Bindings(x)
    for each in run:
        call, access = each.call, each.access
        if each.claim:
            bound.claimed(call.cache, each.claim)
        elif access is None:
            bound.recurrent(call, len(each.lowered.results))
        elif access.packed:
            bound.packed(call, access)
        elif call.kv_source:
            bound.shared(call, access, call.kv_source)
        else:
            bound.dense(call, access)
        if whole and call.layer_input is not None:
            bound.layer_input(call.layer_input)
    if asked and head:
        bound.head(asked)
    return bound.run(kernel)


def _through_graphs(call: LayerCall, x: mx.array) -> mx.array:
    layer, own = call.layer, isinstance(call.layer.mixer, ops.Attend) and not call.kv_source
    if own and (alone := _ready(call, form_of(x), whole=False)):
        (qkv,) = graphs.graph(layer, before_mixer)(x)
        if (attended := _through_megakernel([alone], qkv, whole=False)) is not None:
            return graphs.graph(layer, after_mixer)(x, qkv, attended, call.layer_input)
    return graphs.run_layer(call, x)


def run_layers(calls: Sequence[LayerCall], x: mx.array) -> mx.array:
    run: list[_Ready] = []
    form = form_of(x)

    def end_run(x: mx.array) -> mx.array:
        if not run or (y := _through_megakernel(run, x)) is None:
            y = x
            for each in run:
                y = _through_graphs(each.call, y)
        run.clear()
        return y

    for call in calls:
        if len(run) == _MOST_LAYERS:
            x = end_run(x)
        served = not call.kv_source or any(each.call is call.kv_source for each in run)
        if served and (ready := _ready(call, form)):
            run.append(ready)
        else:
            x = _through_graphs(call, end_run(x))
            form = form_of(x)
    return end_run(x)


def read_prompt(calls: Sequence[LayerCall], x: mx.array) -> mx.array:
    """The GPU runs each layer while Python builds the next, which can take as long.

    Layers that write no cache stay lazy, since most of a prompt's logits are never asked for.
    """
    for call in calls:
        if not call.kv_source:
            mx.async_eval(x)
        x = run_layer(call, x)
    return x
