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
from .hot import hot_bytes, remaining_errors
from .job import Job
from .notes import Notes
from .recipe import BITS, GROUP_SIZES
from .resources import recycling_activations
from .rotation import Group
from .sampling import sampler
from .sensitivity import Sensitivity, measure
from .shards import header_bytes_at_most
from .solve import stored
from .stages import rotate_stage
from .statistics import SAMPLE_TOKENS
from .stream import Stage, stream
from .targets import Allotment

_SAMPLED_ROWS, _TRIED_BITS = 64, 4
_WINDOW = 256
_DOUBT = 0.6  # the log of the largest factor by which a cost is tempered
# Against 4 bits. Each bit doubles the steps and adds one; at 2, errors are no longer small.
_RELATIVE_ERROR = {2: 24.0, 3: 4.4, 4: 1.0, 5: 0.24, 6: 0.06, 8: 0.004}
_FILE_BYTES = 48  # of a shard's header, besides its tensors


@dataclass(frozen=True)
class _Unit:
    """Layers that share a grid, and the bytes and the KL that each allotment would cost."""

    paths: tuple[str, ...]
    options: dict[Allotment, tuple[int, float]]


def _energy(x: mx.array) -> float:
    return float(mx.square(x.astype(mx.float32)).sum()) + 1e-30


def _cost(
    path: str, weight: mx.array, error: mx.array, x: mx.array | None, found: Sensitivity | None
) -> float:
    """The KL of an `error` in some of the rows, times the energy of all of them. `x` is inputs."""
    if found is None:
        return _energy(error) * weight.size
    cost = found.lookups.get(path, 0) * _energy(error) / weight.shape[-2]
    if x is not None and path in found.outputs:
        squares, prices = np.array(mx.square(x @ error.T).sum(axis=1)), found.outputs[path]
        paired = prices if len(prices) == len(squares) else prices.mean()
        cost += np.mean(paired * squares) / math.prod(weight.shape[:-2])  # one of several experts
    return float(cost * _energy(weight) / 2)


def _unit(stage: Stage, group: Group, found: Sensitivity | None, dtype: mx.Dtype) -> _Unit:
    weights = {path: stage.weights[f"{path}.weight"] for path in group.paths}
    width, hessian = weights[group.paths[0]].shape[-1], group.hessian()
    x, count = group.sample() if group.statistics else None, sum(w.size for w in weights.values())
    options = {}
    for size in (size for size in GROUP_SIZES if width % size == 0):
        factor, cost = None if hessian is None else factorize(hessian, size), 0.0
        for path, weight in weights.items():
            rows = weight.reshape(-1, width)
            sample = rows[:: max(len(rows) // _SAMPLED_ROWS, 1)][:_SAMPLED_ROWS].astype(mx.float32)
            packed = quantize(sample, factor, Grid(_TRIED_BITS, size), dtype)
            error = sample - kernels.dequantize(packed, mx.float32)
            cost += _cost(path, weight, error, x, found) / _energy(sample)
        for bits in BITS:
            size_in_bytes = stored_bytes(count, Grid(bits, size), dtype.size)
            options[Allotment(bits, size, 0)] = size_in_bytes, cost * _RELATIVE_ERROR[bits]
    return _Unit(group.paths, options)


def _with_hot_rows(unit: _Unit, stage: Stage, token_counts: np.ndarray, dtype: mx.Dtype) -> _Unit:
    """More options for a rotated layer that has a row for each token."""
    path, options = unit.paths[0], dict(unit.options)
    *_, rows, width = stage.weights[f"{path}.weight"].shape
    rotated = f"{path}.signs" in stage.weights
    if stage.path or unit.paths[1:] or rows != len(token_counts) or not rotated:
        return unit
    for count, left in remaining_errors(token_counts).items():
        for plain, (size, cost) in unit.options.items():
            extra = hot_bytes(path, count, width, plain.group_size, dtype)
            options[plain._replace(hot_rows=count)] = size + extra, cost * left
    return _Unit(unit.paths, options)


def _tempered(units: list[_Unit]) -> list[list[tuple[int, float]]]:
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
    model, paths = sampler(job.source, merged=False), list(job.source.layout.shapes)
    try:
        with recycling_activations():
            return measure(model, paths, windows, job.recipe.seed, job.progress)
    except ValueError as error:
        notes.add(f"Bits are spread evenly: the model has no gradient. ({first_line(error)})")
        return None


def _survey_costs(
    job: Job, windows: np.ndarray, token_counts: np.ndarray, found: Sensitivity | None
) -> tuple[list[_Unit], int]:
    """The units, and the bytes of everything else in the files."""
    units: list[_Unit] = []
    others: list[int] = []

    def visit(stage: Stage) -> None:
        paths = list(targets.grids(stage, Grid(4, max(GROUP_SIZES)), Notes(silent=True), {}))
        for group in rotate_stage(stage, paths, job, []):
            unit = _unit(stage, group, found, job.dtype)
            units.append(_with_hot_rows(unit, stage, token_counts, job.dtype))
        others.append(_other_bytes(stage, paths, job))

    def progress(_: str, done: int, total: int) -> None:
        job.progress("Measuring errors", done, total)

    stream(job.source, windows, visit, progress, with_samples=True)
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


def allot(job: Job, windows: np.ndarray, notes: Notes) -> dict[str, Allotment]:
    """For each layer that can be quantized."""
    assert job.recipe.bpw is not None
    token_counts = np.bincount(windows.ravel(), minlength=job.source.layout.vocabulary)
    few = windows[: SAMPLE_TOKENS // min(_WINDOW, windows.shape[1]), :_WINDOW]
    units, fixed = _survey_costs(job, few, token_counts, _sensitivity(job, few, notes))
    options = _tempered(units)
    _refuse_below(job, fixed + sum(min(item)[0] for item in options))
    chosen = choose(options, math.floor(job.recipe.bpw * job.source.parameters / 8) - fixed)
    return {
        path: list(unit.options)[index]
        for unit, index in zip(units, chosen, strict=True)
        for path in unit.paths
    }
