"""`--bpw`: the bits and group size of each layer, from what its rounding costs in KL.

A short pass solves a sample of each matrix's rows, which gives the error at its output. Gradients
say what such an error costs. Layers that read one input get the same grid, so that they still run
as one matmul.
"""

import math
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from .. import kernels
from ..errors import InputError, first_line
from ..kernels import Grid
from ..quant.allocation import choose, stored_bytes
from ..quant.solver import factorize, quantize
from . import targets
from .job import Job
from .notes import Notes
from .recipe import BITS, GROUP_SIZES
from .rotation import Group
from .sampling import sampler
from .sensitivity import Sensitivity, measure
from .shards import header_bytes_at_most
from .solve import stored
from .stages import rotate_stage
from .stream import Stage, stream

_SAMPLED_ROWS, _TRIED_BITS = 64, 4
_ERROR_WINDOWS = 16, 256  # windows and their length
_GRADIENT_WINDOWS = 16, 128
_FILE_BYTES = 48  # of a shard's header, besides its tensors


@dataclass(frozen=True)
class _Price:
    """KL for each unit of error: squared at a layer's output, and relative in a looked-up row."""

    output: float
    lookup: float


@dataclass(frozen=True)
class _Unit:
    """Layers that share a grid, and the KL that each grid would cost."""

    paths: tuple[str, ...]
    weights: int
    costs: dict[Grid, float]


def _energy(x: mx.array) -> float:
    return float(mx.square(x.astype(mx.float32)).sum())


def _price(path: str, weight: mx.array, found: Sensitivity | None) -> _Price:
    if found is None:
        return _Price(0, weight.size)
    # A row's share of the squared weights is its share of the rounding error too.
    rows = mx.square(weight.astype(mx.float32)).sum(axis=-1).reshape(-1, weight.shape[-2])
    energy = np.array(rows.mean(axis=0), np.float64) + 1e-30
    output = found.outputs[path] @ energy / energy.sum() if path in found.outputs else 0
    lookup = found.lookups[path].mean() * energy.mean() if path in found.lookups else 0
    return _Price(output / 2, lookup / 2)


def _cost(
    weight: mx.array, sample: mx.array, error: mx.array, hessian: mx.array | None, price: _Price
) -> float:
    """`sample` is some rows of `weight`, and `error` what rounding did to them."""
    one_matrix = _energy(weight) * math.prod(weight.shape[-2:]) / weight.size  # of several experts
    at_output = 0.0 if hessian is None else float(((error @ hessian) * error).sum()) * one_matrix
    return (price.output * at_output + price.lookup * _energy(error)) / (_energy(sample) + 1e-30)


def _unit(stage: Stage, group: Group, prices: dict[str, _Price], dtype: mx.Dtype) -> _Unit:
    weights = {path: stage.weights[f"{path}.weight"] for path in group.paths}
    width = weights[group.paths[0]].shape[-1]
    seen = group.statistics.hessian() if group.statistics else None
    hessian = None if seen is None else group.to_new_basis(seen)
    costs: dict[Grid, float] = {}
    for size in (size for size in GROUP_SIZES if width % size == 0):
        factor, cost = None if hessian is None else factorize(hessian, size), 0.0
        for path, weight in weights.items():
            rows = weight.reshape(-1, width)
            sample = rows[:: max(len(rows) // _SAMPLED_ROWS, 1)][:_SAMPLED_ROWS].astype(mx.float32)
            packed = quantize(sample, factor, Grid(_TRIED_BITS, size), dtype)
            error = sample - kernels.dequantize(packed, mx.float32)
            cost += _cost(weight, sample, error, hessian, prices[path])
        costs |= {Grid(bits, size): cost * 4.0 ** (_TRIED_BITS - bits) for bits in BITS}
    return _Unit(group.paths, sum(weight.size for weight in weights.values()), costs)


def _other_bytes(stage: Stage, packed: list[str], job: Job) -> int:
    """At most this much of the stage's file is anything but the `packed` layers' own data."""
    rest, headers = dict(stage.weights), _FILE_BYTES
    for path in packed:
        width = rest.pop(f"{path}.weight").shape[-1]
        headers += 3 * header_bytes_at_most(f"{path}.weight")
        if not stage.path and job.recipe.rotation == "online":  # more text may decide to centre it
            rest[f"{path}.row_mean"] = mx.zeros(width)
    tensors = stored(rest, job.source.precise, job.dtype)
    return headers + sum(x.nbytes + header_bytes_at_most(name) for name, x in tensors.items())


def _sensitivity(job: Job, windows: np.ndarray, notes: Notes) -> Sensitivity | None:
    (count, length), paths = _GRADIENT_WINDOWS, list(job.source.layout.shapes)
    model = sampler(job.source, merged=False)
    try:
        return measure(model, paths, windows[:count, :length], job.recipe.seed, job.progress)
    except ValueError as error:
        notes.add(f"Bits are spread evenly: the model has no gradient. ({first_line(error)})")
        return None


def _survey_costs(
    job: Job, windows: np.ndarray, found: Sensitivity | None
) -> tuple[list[_Unit], int]:
    """The units, and the bytes of everything else in the files."""
    units: list[_Unit] = []
    others: list[int] = []

    def visit(stage: Stage) -> None:
        paths = list(targets.grids(stage, Grid(4, max(GROUP_SIZES)), Notes(silent=True), {}))
        prices = {path: _price(path, stage.weights[f"{path}.weight"], found) for path in paths}
        groups = rotate_stage(stage, paths, job, [])
        units.extend(_unit(stage, group, prices, job.dtype) for group in groups)
        others.append(_other_bytes(stage, paths, job))

    count, length = _ERROR_WINDOWS
    stream(
        job.source,
        windows[:count, :length],
        visit,
        lambda _, *at: job.progress("Measuring errors", *at),
    )
    return units, sum(others)


def _refuse_below(job: Job, least_bytes: int) -> None:
    least = 8 * least_bytes / job.source.parameters
    if least > (job.recipe.bpw or 0):
        raise InputError(
            f"This model cannot be made smaller than --bpw {math.ceil(100 * least) / 100}."
        )


def check_budget(job: Job) -> None:
    """Refuse before any work a budget that the matrices alone would exceed."""
    least = 0
    for shape in job.source.layout.shapes.values():
        size = max((size for size in GROUP_SIZES if shape[-1] % size == 0), default=GROUP_SIZES[0])
        least += stored_bytes(math.prod(shape), Grid(min(BITS), size), job.dtype.size)
    _refuse_below(job, least)


def allot(job: Job, windows: np.ndarray, notes: Notes) -> dict[str, tuple[int, int]]:
    """The bits and the group size of each layer that can be quantized."""
    assert job.recipe.bpw is not None
    units, fixed = _survey_costs(job, windows, _sensitivity(job, windows, notes))
    options = [
        [
            (stored_bytes(unit.weights, grid, job.dtype.size), cost)
            for grid, cost in unit.costs.items()
        ]
        for unit in units
    ]
    budget = math.floor(job.recipe.bpw * job.source.parameters / 8) - fixed
    _refuse_below(job, fixed + sum(min(item)[0] for item in options))
    grids = [list(unit.costs)[i] for unit, i in zip(units, choose(options, budget), strict=True)]
    return {
        path: (grid.bits, grid.group_size)
        for unit, grid in zip(units, grids, strict=True)
        for path in unit.paths
    }
