"""The decoder layers for one new token of each sequence, in as few launches as can be.

On CUDA that is one chain, which writes to the caches in place. A layer with an operation that no
link serves, and on Metal every layer, is replayed from compiled graphs on each side of its cache.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from ..operands import AttendingLayer, Visit
from ..selfcheck import noise, trusted
from ..tracing import inference_graph
from . import launches, recording, turns
from .attend import Access
from .chain import MOST_PARAMETERS, Chain
from .jit import is_cuda
from .recording import Input, Piece

_MOST_LAYERS = MOST_PARAMETERS // 64


class _Chained(NamedTuple):
    visit: Visit
    access: Access | None  # None for a recurrent layer
    piece: Piece


def _graph(visit: Visit, function: Callable[..., Any]) -> Callable[..., Any]:
    memo = visit.layer.memo
    if (name := function.__name__) not in memo:
        memo[name] = inference_graph(function)
    return memo[name]


def _chained(visit: Visit, x: Input, whole: bool = True) -> _Chained | None:
    layer, access = visit.layer, None
    if isinstance(layer, AttendingLayer):
        if (access := turns.access_of(visit, layer.attention, x)) is None:
            return None
    elif (visit.cache[0].dtype, visit.cache[1].dtype) != (x.dtype, mx.float32):
        return None
    if (extra := visit.layer_input) is not None:
        if extra.dtype != x.dtype:
            return None
        x = Input(x.shape, x.dtype, extra.shape)
    try:
        piece = layer.memo[key := (x, access, whole)]
    except KeyError:
        if isinstance(layer, AttendingLayer):
            assert access
            piece = layer.memo[key] = recording.attending(layer, x, access, whole)
        else:
            piece = layer.memo[key] = recording.recurrent(layer, x, visit.cache.cache)
    return piece and _Chained(visit, access, piece)


def _joined(run: Sequence[_Chained]) -> Chain | None:
    pieces = {each.visit: each.piece for each in run}
    given, results, y = [run[0].piece.x], [run[-1].piece.y], None
    same: dict[int, mx.array] = {}
    for visit, _, piece in run:
        if y is not None:
            same[id(piece.x)] = y
        if visit.lender:
            lent = pieces[visit.lender]
            buffers = lent.results[:2] if len(lent.results) > 1 else lent.given[:2]
            same |= zip(map(id, piece.given), buffers, strict=False)
        given += piece.given[2:] if visit.lender else piece.given
        results += piece.results
        y = piece.y
    chain = Chain([x for piece in pieces.values() for x in piece.launches], given, results, same)

    def trial() -> tuple[list[mx.array], list[mx.array]]:
        arrays = [noise(given[0].shape, given[0].dtype)]
        for visit, _, piece in run:
            arrays += piece.noisy()[2 if visit.lender else 0 :]
        return chain.beside_its_links(arrays, [x.shape for x in results])

    return chain if trusted("chain", chain.code, trial) else None


def _through_chain(run: Sequence[_Chained], x: mx.array, whole: bool = True) -> mx.array | None:
    memo, key = run[0].visit.layer.memo, tuple([each.piece for each in run])
    if key not in memo:
        memo[key] = _joined(run)
    if (chain := memo[key]) is None:
        return None
    taken = turns.Turns(x, key[-1].y.shape)
    for visit, access, _ in run:
        if access is None or not isinstance(visit.layer, AttendingLayer):
            taken.recurrent(visit)
        elif access.packed:
            taken.packed(visit, access)
        elif visit.lender:
            taken.borrowed(visit, access, visit.lender)
        else:
            taken.plain(visit, access, visit.layer.attention.lends)
        if whole and visit.layer_input is not None:
            taken.given.append(visit.layer_input)
    y = taken.finish(chain(taken.given, taken.scalars, taken.shapes))
    # MLX orders the kernels of one CUDA graph by their outputs, and knows nothing of a write in
    # place. So the graph is closed before anything else can read a cache.
    mx.async_eval(y)
    return y


def _through_graphs(visit: Visit, x: mx.array) -> mx.array:
    layer, cache = visit.layer, visit.cache
    if not isinstance(layer, AttendingLayer):
        y, cache[0], cache[1] = _graph(visit, layer.recur)(x, cache[0], cache[1])
        return y
    steps, heads, attended = layer.steps, layer.attention.heads, None
    if heads.rope is not None and heads.frequencies is None:
        return steps.decode(x, visit)  # an unknown RoPE may need the offset as a number
    if (
        is_cuda()
        and not visit.lender
        and (alone := _chained(visit, Input(x.shape, x.dtype), False))
    ):
        attended = _through_chain([alone], qkv := _graph(visit, steps.project)(x), whole=False)
    if attended is None:
        qkv, *parts = _graph(visit, steps.before_cache)(x, launches.offsets_of(visit.offset))
        attended = steps.attend(parts, visit)
    return _graph(visit, steps.finish)(x, qkv, attended, visit.layer_input)


def decode(visits: Sequence[Visit], x: mx.array) -> mx.array:
    run: list[_Chained] = []
    chainable, form = is_cuda() and x.size, Input(x.shape, x.dtype)

    def end_run(x: mx.array) -> mx.array:
        if not run or (y := _through_chain(run, x)) is None:
            y = functools.reduce(lambda h, each: _through_graphs(each.visit, h), run, x)
        run.clear()
        return y

    for visit in visits:
        if len(run) == _MOST_LAYERS:
            x = end_run(x)
        served = not visit.lender or any(each.visit is visit.lender for each in run)
        if chainable and served and (chained := _chained(visit, form)):
            run.append(chained)
        else:
            x = _through_graphs(visit, end_run(x))
            form = Input(x.shape, x.dtype)
    return end_run(x)
