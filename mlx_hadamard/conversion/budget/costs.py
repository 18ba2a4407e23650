"""Measures what each way of rounding a layer would cost, in bytes and in KL.

A short pass solves a sample of each matrix's rows, which gives the error at its output. Gradients
say what such an error costs. Layers that read one input get the same scheme, so that they still run
as one matmul.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ... import kernels
from ...checkpoint.headers import header_bytes_at_most
from ...errors import first_line
from ...kernels import Scheme
from ...quant.codecs.registry import codec_of
from ...quant.feedback import factorize, quantize
from ...rotate.rows import Rows, rows_of
from ..calibrate.layerwise import Stage, visit_stages
from ..calibrate.sampling import sampler
from ..calibrate.sensitivity import Sensitivity, measure_sensitivity
from ..calibrate.statistics import SAMPLE_TOKENS
from ..job import Job
from ..journal import Journal
from ..notes import Notes
from ..resources import recycling_activations
from ..rotation.groups import Group
from ..rotation.stage import rotate_stage
from ..solve.groups import stored
from ..solve.hot import hot_bytes, remaining_errors
from ..solve.plan import Allotment, matrices

_SAMPLED_ROWS = 64
_WINDOW = 256
_FILE_BYTES = 48  # of a shard's header, besides its tensors


@dataclass(frozen=True)
class Unit:
    """Layers that share a scheme, and the bytes and the KL that each allotment would cost."""

    paths: tuple[str, ...]
    options: dict[Allotment, tuple[int, float]]


@dataclass(frozen=True)
class Costs:
    units: list[Unit]
    other_bytes: int  # of all in the files that is not a unit's

    def plain(self) -> Any:
        """In a form that JSON holds."""
        units = [
            (unit.paths, [(asdict(a.scheme), a.hot_rows, cost) for a, cost in unit.options.items()])
            for unit in self.units
        ]
        return units, self.other_bytes

    @classmethod
    def from_plain(cls, plain: Any) -> "Costs":
        units = [
            Unit(tuple(paths), {Allotment(Scheme(**s), hot): tuple(c) for s, hot, c in options})
            for paths, options in plain[0]
        ]
        return cls(units, plain[1])


def _energy(x: mx.array) -> float:
    return float(mx.square(x.astype(mx.float32)).sum()) + 1e-30


def _cost(
    path: str, weight: Rows, error: mx.array, x: mx.array | None, found: Sensitivity | None
) -> float:
    """The KL of an `error` in some of the rows, times the energy of all of them. `x` is inputs."""
    if found is None:
        return _energy(error) * weight.size
    cost = found.lookups.get(path, 0) * _energy(error) / weight.shape[-2]
    if x is not None and path in found.outputs:
        squares, prices = np.array(mx.square(x @ error.T).sum(axis=1)), found.outputs[path]
        paired = prices if len(prices) == len(squares) else prices.mean()
        cost += np.mean(paired * squares) / math.prod(weight.shape[:-2])  # one of several experts
    return float(cost * sum(_energy(weight[part]) for part in weight.slices()) / 2)


def _unit(stage: Stage, group: Group, found: Sensitivity | None, job: Job) -> Unit:
    assert job.target.scheme is not None
    weights = {path: rows_of(stage.weights[f"{path}.weight"]) for path in group.paths}
    width, hessian = weights[group.paths[0]].shape[-1], group.hessian()
    shape = sum(weight.size for weight in weights.values()) // width, width
    x, options = group.sample() if group.statistics else None, {}
    for tried, others in codec_of(job.target.scheme).alternatives(shape).items():
        factor, cost = None if hessian is None else factorize(hessian, tried.group_size), 0.0
        for path, weight in weights.items():
            sample = weight[:: max(len(weight) // _SAMPLED_ROWS, 1)][:_SAMPLED_ROWS]
            packed = quantize(sample, factor, tried, job.dtype)
            error = sample - kernels.dequantize(packed, mx.float32)
            cost += _cost(path, weight, error, x, found) / _energy(sample)
        for scheme, factor_of_error in others.items():
            size = codec_of(scheme).stored_bytes(shape, job.dtype)
            options[Allotment(scheme)] = size, cost * factor_of_error
    return Unit(group.paths, options)


def _with_hot_rows(unit: Unit, stage: Stage, token_counts: np.ndarray, dtype: mx.Dtype) -> Unit:
    """More options for a rotated layer that has a row for each token."""
    path, options = unit.paths[0], dict(unit.options)
    *_, rows, width = stage.weights[f"{path}.weight"].shape
    rotated = f"{path}.signs" in stage.weights
    if stage.path or unit.paths[1:] or rows != len(token_counts) or not rotated:
        return unit
    for count, left in remaining_errors(token_counts).items():
        for plain, (size, cost) in unit.options.items():
            extra = hot_bytes(path, count, width, plain.scheme.group_size, dtype)
            options[plain._replace(hot_rows=count)] = size + extra, cost * left
    return Unit(unit.paths, options)


def _other_bytes(stage: Stage, packed: list[str], parts: int, job: Job) -> int:
    """At most this much of the stage's file is anything but the `packed` layers' own data."""
    rest, headers = dict(stage.weights), _FILE_BYTES
    for path in packed:
        width = rest.pop(f"{path}.weight").shape[-1]
        headers += (1 + parts) * header_bytes_at_most(f"{path}.weight")
        if not stage.path and job.target.rotation == "online":  # more text may decide to centre it
            rest[f"{path}.row_mean"] = mx.zeros(width)
    tensors = stored(rest, job.source.precise, job.dtype)
    return headers + sum(x.nbytes + header_bytes_at_most(name) for name, x in tensors.items())


def _sensitivity(job: Job, windows: np.ndarray, notes: Notes) -> Sensitivity | None:
    model, paths = sampler(job.source, merged=False), list(job.source.layout.shapes)
    try:
        with recycling_activations():
            return measure_sensitivity(model, paths, windows, job.calibration.seed, job.progress)
    except (ValueError, RuntimeError) as error:
        if not kernels.lacks_gradient(error):
            raise
        notes.add(f"Bits are spread evenly: the model has no gradient. ({first_line(error)})")
        return None


def measure_costs(job: Job, windows: np.ndarray, notes: Notes) -> Costs:
    """They hold for any size: the target's `bpw` is not read."""
    assert job.target.scheme is not None
    token_counts = np.bincount(windows.ravel(), minlength=job.source.layout.vocabulary)
    few = windows[: SAMPLE_TOKENS // min(_WINDOW, windows.shape[1]), :_WINDOW]
    found, codec = _sensitivity(job, few, notes), codec_of(job.target.scheme)
    units: list[Unit] = []
    others: list[int] = []

    def visit(stage: Stage) -> None:
        paths = matrices(stage, Notes(silent=True))
        paths = [p for p in paths if codec.alternatives(stage.weights[f"{p}.weight"].shape)]
        for rotated in rotate_stage(stage, paths, job):
            stage = stage.with_tensors(rotated.tensors)
            unit = _unit(stage, rotated.group, found, job)
            units.append(_with_hot_rows(unit, stage, token_counts, job.dtype))
        others.append(_other_bytes(stage, paths, len(codec.parts), job))

    def progress(_: str, done: int, total: int) -> None:
        job.progress("Measuring errors", done, total)

    visit_stages(job.source, few, visit, progress=progress, with_samples=True)
    return Costs(units, sum(others))


def recall_costs(job: Job, windows: np.ndarray, journal: Journal) -> Costs:
    """The costs that an earlier run measured, or else new ones."""
    saved = journal.once(
        "costs", job.notes, lambda notes: measure_costs(job, windows, notes).plain()
    )
    return Costs.from_plain(saved)
