"""The CPU back end's operations for rounding a matrix."""

import ctypes
import math

import mlx.core as mx

from ..operands import Scheme
from ..viterbi import codebook
from . import structs
from .buffers import Pins, output
from .library import native


def gram(x: mx.array) -> mx.array | None:
    if not x.size:
        return None
    pin, (*stack, rows, width) = Pins(), x.shape
    (y, out), start = output((*stack, width, width)), pin(x) or 0
    for at in range(0, 4 * width * math.prod(stack), 4 * width):
        native().mh_gram(start + at * rows, out + at * width, rows, width)
    return y


def sweep(
    weight: mx.array,
    carried: mx.array,
    feedback: mx.array,
    pivots: mx.array,
    scales: mx.array,
    biases: mx.array,
    scheme: Scheme,
) -> tuple[mx.array, mx.array, mx.array]:
    pin = Pins()
    (levels, levels_out), (errors, errors_out) = output(weight.shape), output(weight.shape)
    choices, choices_out = output(weight.shape[:1], mx.int32)
    native().mh_sweep(
        *map(pin, (weight, carried, feedback, pivots, scales, biases)),
        *(
            levels_out,
            errors_out,
            choices_out,
            *weight.shape,
            scales.shape[1],
            len(feedback) // weight.shape[1],
            structs.level_set(scheme),
        ),
    )
    return levels, errors, choices


def trellis_sweep(
    weight: mx.array,
    carried: mx.array,
    feedback: mx.array,
    scales: mx.array,
    words: int,
    window: int,
) -> tuple[mx.array, mx.array] | None:
    if window - (words + 1) // 2 < 5:  # a step's states must fill two vectors
        return None
    pin, columns = Pins(), weight.shape[1]
    rings, rings_out = output((len(scales) * words, columns), mx.uint32)
    errors, errors_out = output(weight.shape)
    job = structs.TrellisJob(
        weight=pin(weight),
        carried=pin(carried),
        feedback=pin(feedback),
        scales=pin(scales),
        values=pin(codebook()),
        rings=rings_out,
        errors=errors_out,
        columns=columns,
        words=words,
        window=window,
        matrix_bands=len(scales) * columns // len(feedback),
    )
    native().mh_trellis_sweep(ctypes.byref(job), len(scales))
    return rings, errors
