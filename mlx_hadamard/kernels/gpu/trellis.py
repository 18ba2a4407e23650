"""The launches of the kernels for trellis codes, or None where they do not fit the input."""

import math

import mlx.core as mx

from ...model_file.trellis import BAND, band_table
from ..operands import MOST_STEP_TOKENS, Matrix, Prologue, Rotation, output_width, stored_order
from .jit import Launch, is_cuda
from .launches import ceil_div, transform

_MOST_THREADS = 512
_MATVEC_THREADS = 128  # an M1 allows fewer threads to a kernel the more registers it has
_SEARCH_GROUPS, _MOST_STATES = 512, 2048  # two steps' costs take half of a Metal group's memory
_MOST_KEPT = 64  # values of windows in a thread's registers


def codes(matrix: Matrix) -> tuple[dict[str, float], dict[str, mx.array]]:
    """The constants and inputs that all readers share. Each array has an axis for experts."""
    if "gpu" not in matrix.memo:
        layout, parts = matrix.trellis, matrix.parts
        assert layout is not None
        together = all(3 * run.words // 2 + run.window <= 32 for run in layout.runs)
        constants = {
            "SPAN": 4 if together else 2,  # rows whose windows lie within 32 bits
            "GROUP_SIZE": layout.group_size,
            "MIXED": layout.mixed,
            "REORDERED": layout.reordered,
        }
        inputs = {
            "weight": matrix.weight.reshape(-1, *matrix.weight.shape[-2:]),
            "cell_scales": parts["cell_scales"],
            "output_scales": parts["output_scales"].reshape(-1, layout.rows),
            "bands": band_table(layout.runs),
        }
        if (order := stored_order(matrix)) is not None:
            inputs["order"] = order
        matrix.memo["gpu"] = constants, inputs
    return matrix.memo["gpu"]


def matvec(
    x: mx.array,
    matrix: Matrix,
    before: Prologue,
    rotation: Rotation | None,
    residual: mx.array | None,
    experts: mx.array | None = None,
) -> list[Launch]:
    """`experts` names one for each row of `x`."""
    layout, (outputs, width) = matrix.trellis, matrix.shape
    shape, rows = (*x.shape[:-1], outputs), math.prod(x.shape[:-1])
    if layout is None or output_width(x, before) != width or not rows:
        return []
    if residual is not None and residual.shape != shape:
        return []
    x, launches = x.reshape(rows, -1), []
    if before or rotation or matrix.input_scheme:
        if not (prepared := transform(x, before, rotation, False, matrix.input_scheme)):
            return []
        launches, x = [prepared], prepared.promised[0]
    together = 1 if experts is not None else min(1 << (rows - 1).bit_length(), MOST_STEP_TOKENS)
    constants, inputs = codes(matrix)
    constants = constants | {
        "THREADS": _MATVEC_THREADS,
        "WIDTH": width,
        "TOKENS": together,
        "RATES": sum({1 << run.words for run in layout.runs}),
        "EXPERTS": experts is not None,
        "BIASED": matrix.bias is not None,
        "RESIDUAL": residual is not None,
    }
    optional = {"bias": matrix.bias, "residual": residual, "experts": experts}
    inputs = {"x": x} | inputs | {name: y for name, y in optional.items() if y is not None}
    groups = 2 * ceil_div(outputs, BAND) * ceil_div(rows, together)
    return [*launches, Launch("trellis_matvec.h", constants, inputs, {"y": shape}, x.dtype, groups)]


def unpack(matrix: Matrix, dtype: mx.Dtype) -> Launch:
    (constants, inputs), (rows, width) = codes(matrix), matrix.shape
    experts = matrix.weight.shape[:-2]
    groups = math.prod(experts) * 2 * ceil_div(rows, BAND) * ceil_div(width, 128)
    outputs = {"y": (*experts, rows, width)}
    return Launch("trellis_unpack.h", constants | {"THREADS": 128}, inputs, outputs, dtype, groups)


def look_up(matrix: Matrix, rows: mx.array, dtype: mx.Dtype) -> Launch | None:
    if matrix.trellis is None or matrix.trellis.mixed or not rows.size:
        return None
    constants, inputs = codes(matrix)
    inputs = inputs | {"rows": rows.astype(mx.uint32).reshape(-1)}
    if matrix.trellis.reordered:
        inputs["positions"] = matrix.parts["positions"]
    outputs = {"y": (*rows.shape, matrix.shape[1])}
    return Launch(
        "trellis_look_up.h", constants | {"THREADS": 256}, inputs, outputs, dtype, rows.size
    )


def sweep(arrays: tuple[mx.array, ...], words: int, window: int) -> Launch | None:
    """The last output is only room to work in."""
    inputs = dict(zip(("weight", "carried", "feedback", "scales"), arrays, strict=True))
    bands, columns, states = (
        len(inputs["scales"]),
        inputs["weight"].shape[1],
        2 ** (window - words // 2),
    )
    if not 2 * BAND <= states <= _MOST_STATES:
        return None
    groups = min(bands, _SEARCH_GROUPS)
    threads = min(states >> words % 2, _MOST_THREADS)  # each has whole states, at every step
    constants = {
        "THREADS": threads,
        "WORDS": words,
        "WINDOW": window,
        "KEPT": is_cuda() and 2**window // threads <= _MOST_KEPT,
        "MOST_GROUPS": _SEARCH_GROUPS,
    }
    return Launch(
        "trellis_sweep.h",
        constants=constants,
        inputs=inputs,
        outputs={
            "rings": (bands * words, columns),
            "errors": (bands * BAND, columns),
            "trail": (groups, BAND, states),
        },
        dtype=mx.float32,
        groups=groups,
        other_dtypes={"rings": mx.uint32, "trail": mx.uint8},
    )
