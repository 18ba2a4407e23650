"""CUDA's launches for the two ends of a model, which have passed their self-check, or None."""

from dataclasses import replace

import mlx.core as mx

from ... import reference, token_ops
from ...operands import Matrix, Norm, Table
from ...selfcheck import Results, noise
from .. import cuda, trellis
from ..checked import Launches, checked, in_float32, sample_of
from ..jit import MEGAKERNEL_THREADS as THREADS
from ..jit import Launch, is_cuda
from ..launches import MOST_ITEMS, Constants, Prepared, ceil_div, prepare
from .product import MOST_TOKENS, product

_TRIED_HOT_ROWS = 20
_STATIC_BYTES = 17 << 10


def _sample(table: Table) -> Table:
    top = replace(table, matrix=sample_of(table.matrix))
    if not table.hot:
        return top
    count = min(len(table.hot[0]), _TRIED_HOT_ROWS)
    rows = 2 * mx.arange(count) if 2 * count <= top.matrix.shape[0] else mx.arange(count)
    return replace(top, hot=(rows.astype(table.hot[0].dtype), table.hot[1].rows(slice(count))))


def _rows_of(matrix: Matrix, prefix: str = "") -> tuple[Constants, dict[str, mx.array]] | None:
    if layout := matrix.trellis:
        constants, inputs = trellis.codes(matrix)
        inputs = inputs | ({"positions": matrix.parts["positions"]} if layout.reordered else {})
        return None if layout.mixed else (constants | {"TRELLIS": True}, inputs)
    if matrix.mode not in (None, "affine"):
        return None
    sizes = {"BITS": x.bits, "GROUP_SIZE": x.group_size} if (x := matrix.scheme) else {}
    tensors = {prefix + name: tensor for name, tensor in matrix.tensors.items()}
    return {prefix.upper() + name: size for name, size in sizes.items()}, tensors


def _embedding(table: Table) -> Prepared | None:
    """All of the launch that no token changes."""
    width = table.matrix.shape[1]
    prepared = prepare(mx.zeros(width), None, table.rotation, True, None)
    parts = [prepared, _rows_of(table.matrix)]
    if table.hot:
        parts += [_rows_of(table.hot[1], "hot_"), ({}, {"hot_rows": table.hot[0]})]
    if table.mean is not None:
        parts.append(({"CENTRED": True}, {"mean": table.mean}))
    items = ceil_div(width, 8 * THREADS)
    if None in parts or items > MOST_ITEMS or 4 * width + _STATIC_BYTES > cuda.shared_memory():
        return None
    constants: Constants = {"THREADS": THREADS, "ITEMS": items}
    inputs: dict[str, mx.array] = {}
    for more, arrays in filter(None, parts):
        constants, inputs = constants | more, inputs | arrays
    del inputs["x"]  # the kernel unpacks that
    return constants, inputs


def _as_read(tokens: mx.array) -> mx.array:
    return tokens if tokens.dtype in (mx.int32, mx.uint32) else tokens.astype(mx.int32)


def embed(tokens: mx.array, table: Table, dtype: mx.Dtype) -> Launches | None:
    def launch(tokens: mx.array, table: Table) -> Launch | None:
        if "embedding" not in table.memo:
            table.memo["embedding"] = _embedding(table)
        if (found := table.memo["embedding"]) is None:
            return None
        vocabulary, width = table.matrix.shape
        return Launch(
            "embed.cu",
            found[0],
            found[1] | {"tokens": _as_read(tokens)},
            {"y": (*tokens.shape, width)},
            dtype=dtype,
            groups=tokens.size,
            scalars={"vocabulary": vocabulary},
            shared_bytes=4 * width,
        )

    def trial() -> tuple[Launch | None, Results]:
        top = _sample(table)
        few = (7 * mx.arange(15) % top.matrix.shape[0]).astype(tokens.dtype)
        return launch(few, top), [token_ops.embed(few, top, mx.float32)]

    fits = is_cuda() and 0 < tokens.size < 2**31 // THREADS
    return checked(launch(tokens, table), trial) if fits else None


def embedded(tokens: mx.array, table: Table, dtype: mx.Dtype) -> mx.array | None:
    """It keeps the kernel for a step's tokens, since building that takes a twentieth of a step."""
    if (found := table.memo.get(key := (tokens.shape, tokens.dtype, dtype))) is None:
        if not (launches := embed(tokens, table, dtype)):
            return None
        found = launches[0].kernel(), [*launches[0].inputs.values()][:-1]
        if tokens.size <= MOST_TOKENS:
            table.memo[key] = found
    kernel, inputs = found
    return kernel(inputs=[*inputs, _as_read(tokens)])[0]


def _derived(table: Table, dtype: mx.Dtype) -> tuple[dict[str, mx.array], Matrix | None]:
    """As an input, each row's place among the hot ones or -1. And the mean row as a matrix."""
    if dtype not in table.memo:
        inputs = {}
        if table.hot:
            slots = mx.full(table.matrix.shape[0], -1, mx.int32)
            slots[table.hot[0]] = mx.arange(len(table.hot[0]))
            inputs["hot_slots"] = slots
        mean = None if table.mean is None else Matrix(table.mean.astype(dtype)[None])
        mx.eval(inputs, mean.weight if mean else [])
        table.memo[dtype] = inputs, mean
    return table.memo[dtype]


def _head(x: mx.array, table: Table, norm: Norm | None) -> list[Launch] | None:
    if not (main := product(x, table.matrix, norm, table.rotation, None)):
        return None
    inputs, mean = _derived(table, x.dtype)
    hot = product(x, table.hot[1], norm, table.rotation, None) if table.hot else []
    centre = product(x, mean, norm, None, None) if mean else []
    if hot is None or centre is None:
        return None
    *staging, last = main
    added = {name: own[-1].promised[0] for name, own in (("hot", hot), ("centre", centre)) if own}
    constants = last.constants | {"HOT": bool(hot), "CENTRED": bool(centre)}
    last = replace(last, constants=constants, inputs=last.inputs | inputs | added)
    return [*staging, *hot, *centre, last]


def unembed(x: mx.array, table: Table, norm: Norm | None = None) -> Launches | None:
    def trial() -> tuple[Launches | None, Results]:
        small, top = noise(x.shape, x.dtype), _sample(table)
        hot = top.hot and (top.hot[0], in_float32(top.hot[1]))
        exact = replace(top, matrix=in_float32(top.matrix), hot=hot)
        normed = reference.transform(small.astype(mx.float32), norm)
        return _head(small, top, norm), [token_ops.unembed(normed, exact)]

    return checked(_head(x, table, norm), trial) if is_cuda() else None
