"""Chooses each layer's scheme from the measured costs, within the target's size."""

import math

import numpy as np

from ...errors import InputError
from ...quant.allocation import choose
from ...quant.codecs.protocol import Use
from ...quant.codecs.registry import codec_of
from ..job import Job
from ..solve.plan import Allotment
from .costs import Costs, Unit

_DOUBT = 0.6  # the log of the largest factor by which a cost is tempered
_NOTHING_TO_CHOOSE = (
    "--bpw has no bits to choose, because no layer of this model can be quantized: no group size "
    "divides their widths. Leave out --bpw, or use --no-quantize."
)


def _tempered(units: list[Unit]) -> list[list[tuple[int, float]]]:
    """Each unit's bytes and costs, with its cost for each weight drawn toward the usual one.

    On other text a layer matters half as much again, or a third less, and a bit that is wrongly
    taken quadruples its error. So only a clear difference should move bits.
    """
    options = [list(unit.options.values()) for unit in units]
    sizes, costs = np.array([item[0] for item in options], np.float64).T  # all on the same bits
    logs = np.log(costs / sizes + 1e-300)
    factors = np.exp(-_DOUBT * np.tanh(logs - np.median(logs)))
    return [
        [(size, cost * f) for size, cost in item] for item, f in zip(options, factors, strict=True)
    ]


def _refuse_below(job: Job, least_bytes: int) -> None:
    least = 8 * least_bytes / job.source.parameters
    if least > (job.target.bpw or 0):
        raise InputError(
            f"This model cannot be made smaller than --bpw {math.ceil(100 * least) / 100}."
        )


def check_budget(job: Job) -> None:
    """Refuse before any work a budget that the matrices alone would exceed."""
    assert job.target.scheme is not None
    layout, least = job.source.layout, 0
    free = (Use(shape) for path, shape in layout.shapes.items() if path not in layout.read_directly)
    if not any(map(codec_of(job.target.scheme).alternatives, free)):
        raise InputError(_NOTHING_TO_CHOOSE)
    for shape in layout.shapes.values():
        alternatives = codec_of(job.target.scheme).alternatives(Use(shape)).values()
        sizes = (codec_of(s).stored_bytes(shape, job.dtype) for each in alternatives for s in each)
        least += min(sizes, default=math.prod(shape) * job.dtype.size)
    _refuse_below(job, least)


def choose_allotments(costs: Costs, job: Job) -> dict[str, Allotment]:
    """For each layer that can be quantized."""
    assert job.target.bpw is not None
    if not costs.units:
        raise InputError(_NOTHING_TO_CHOOSE)
    options, fixed = _tempered(costs.units), costs.other_bytes
    _refuse_below(job, fixed + sum(min(item)[0] for item in options))
    chosen = choose(options, math.floor(job.target.bpw * job.source.parameters / 8) - fixed)
    return {
        path: list(unit.options)[index]
        for unit, index in zip(costs.units, chosen, strict=True)
        for path in unit.paths
    }
