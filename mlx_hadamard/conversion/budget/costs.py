"""Measures what each way of rounding a layer would cost, in bytes and in KL.

A short pass solves a sample of each matrix's rows, which gives the error at its output. Gradients
say what such an error costs. Layers that read one input must still run as one matmul, so they get
the same scheme unless their codec can stack unequal ones.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from ... import kernels
from ...checkpoint.headers import header_bytes_at_most
from ...kernels import Scheme
from ...quant.codecs.protocol import MatrixInfo
from ...quant.codecs.registry import codec_of, scheme_from
from ...quant.factors import factorize
from ...quant.feedback import quantize
from ...rotate.rows import Rows, row_energies, rows_of
from ..calibrate.layerwise import Stage, visit_stages
from ..calibrate.sensitivity import Sensitivity, capped
from ..calibrate.statistics import SAMPLE_TOKENS
from ..job import Job
from ..journal import Journal
from ..notes import Notes
from ..rotation.groups import Group
from ..rotation.stage import rotate_stage
from ..solve.groups import stored
from ..solve.hot import hot_bytes, remaining_errors
from ..solve.matrix_info import matrix_info
from ..solve.plan import Allocation, matrices

_SAMPLED_ROWS = 64
_WINDOW = 256
_FILE_BYTES = 48  # of a shard's header, besides its tensors


@dataclass(frozen=True)
class Unit:
    """Layers that share a scheme, and the bytes and the KL that each allocation would cost."""

    paths: tuple[str, ...]
    options: dict[Allocation, tuple[int, float]]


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
            Unit(tuple(paths), {Allocation(scheme_from(s), hot): tuple(c) for s, hot, c in options})
            for paths, options in plain[0]
        ]
        return cls(units, plain[1])


def _energy(x: mx.array) -> float:
    return float(mx.square(x.astype(mx.float32)).sum()) + 1e-30


def _short(by_token: np.ndarray) -> np.ndarray:
    """The part of the text on which errors are measured."""
    return by_token[: SAMPLE_TOKENS // min(_WINDOW, by_token.shape[1]), :_WINDOW]


def _cost(
    path: str, info: MatrixInfo, error: mx.array, x: mx.array | None, found: Sensitivity
) -> float:
    """The KL of an `error` in some of the rows, times the energy of all of them. `x` is inputs."""
    size = math.prod(info.shape)
    if not found.tokens:
        return _energy(error) * size
    cost = capped(found.lookups.get(path, np.zeros(1))).mean() * _energy(error) / info.shape[-2]
    if x is not None and path in found.outputs:
        squares, prices = np.array(mx.square(x @ error.T).sum(axis=1)), capped(found.outputs[path])
        experts, own = math.prod(info.shape[:-2]), _short(prices).ravel()
        paired = own[: len(squares)] if experts == 1 and len(own) >= len(squares) else own.mean()
        # The rest of the text says how typical this part is.
        cost += capped(paired * squares).mean() * prices.mean() / (own.mean() + 1e-30) / experts
    assert info.energies is not None
    return float(cost * info.energies.mean() * size / 2)


def _with_energies(info: MatrixInfo, weight: Rows) -> MatrixInfo:
    return replace(info, energies=row_energies(weight))


def _units(stage: Stage, group: Group, job: Job) -> Iterator[Unit]:
    assert job.target.scheme is not None
    codec, hessian = codec_of(job.target.scheme), group.hessian()
    weights = {path: rows_of(stage.weights[f"{path}.weight"]) for path in group.paths}
    infos = {p: _with_energies(matrix_info(stage, p, job), w) for p, w in weights.items()}
    x = group.sample() if group.statistics else None

    samples = {p: w[:: max(len(w) // _SAMPLED_ROWS, 1)][:_SAMPLED_ROWS] for p, w in weights.items()}

    @functools.cache
    def errors(tried: Scheme) -> dict[str, mx.array]:
        """The rows of all are solved together, which takes a GPU no longer than those of one."""
        rows, ends = mx.concatenate([*samples.values()]), np.cumsum([*map(len, samples.values())])
        factors = None if hessian is None else factorize(hessian, tried.group_size)
        lost = rows - kernels.dequantize(quantize(rows, factors, tried, job.dtype), mx.float32)
        return dict(zip(samples, mx.split(lost, ends[:-1].tolist()), strict=True))

    def cost_of(path: str, tried: Scheme) -> float:
        cost = _cost(path, infos[path], errors(tried)[path], x, stage.sensitivity)
        return cost / _energy(samples[path])

    for paths in zip(group.paths) if codec.capabilities.mixes_rates else [group.paths]:
        options = {}
        for tried, others in codec.alternatives(infos[paths[0]]).items():
            cost = sum(cost_of(path, tried) for path in paths)
            for scheme, relative in others.items():
                size = sum(codec_of(scheme).stored_bytes(infos[p].shape, job.dtype) for p in paths)
                options[Allocation(scheme)] = size, cost * relative
        unit = Unit(paths, options)
        yield unit if codec.capabilities.mixes_rates else _with_hot_rows(unit, stage, job.dtype)


def _with_hot_rows(unit: Unit, stage: Stage, dtype: mx.Dtype) -> Unit:
    """More options for a rotated layer that has a row for each token."""
    path, options = unit.paths[0], dict(unit.options)
    *_, rows, width = stage.weights[f"{path}.weight"].shape
    rotated = f"{path}.signs" in stage.weights
    if stage.path or unit.paths[1:] or rows != len(stage.token_counts) or not rotated:
        return unit
    for count, left in remaining_errors(stage.token_counts).items():
        for plain, (size, cost) in unit.options.items():
            extra = hot_bytes(path, count, width, plain.scheme.group_size, dtype)
            options[plain._replace(hot_rows=count)] = size + extra, cost * left
    return Unit(unit.paths, options)


def _other_bytes(stage: Stage, units: list[Unit], job: Job) -> int:
    """At most this much of the stage's file is anything but the units' own data."""
    rest, headers = dict(stage.weights), _FILE_BYTES
    for path, scheme in ((path, next(iter(u.options)).scheme) for u in units for path in u.paths):
        width = rest.pop(f"{path}.weight").shape[-1]
        names = "weight", *codec_of(scheme).parts
        headers += sum(header_bytes_at_most(f"{path}.{name}") for name in names)
        if not stage.path and job.target.plan.at_run_time:  # more text may decide to centre it
            rest[f"{path}.row_mean"] = mx.zeros(width)
    tensors = stored(rest, job.source.precise, job.dtype)
    return headers + sum(x.nbytes + header_bytes_at_most(name) for name, x in tensors.items())


def measure_costs(job: Job, windows: np.ndarray, found: Callable[[str], Sensitivity]) -> Costs:
    """They hold for any size: the target's `bpw` is not read."""
    assert job.target.scheme is not None
    token_counts = np.bincount(windows.ravel(), minlength=job.source.layout.vocabulary)
    codec = codec_of(job.target.scheme)
    units: list[Unit] = []
    others: list[int] = []

    def visit(stage: Stage) -> None:
        stage = replace(stage, token_counts=token_counts)  # of the whole text
        paths = matrices(stage, Notes(silent=True))
        paths = [path for path in paths if codec.alternatives(matrix_info(stage, path, job))]
        own: list[Unit] = []
        for rotated in rotate_stage(stage, paths, job):
            stage = stage.with_tensors(rotated.tensors)
            own += _units(stage, rotated.group, job)
        units.extend(own)
        others.append(_other_bytes(stage, own, job))

    def unguided(stage: str) -> Sensitivity:
        """A solver that weighed these tokens would fit the few costliest, and hide their cost."""
        return replace(found(stage), products={})

    def progress(_: str, done: int, total: int) -> None:
        job.progress("Measuring errors", done, total)

    visit_stages(
        job.source,
        _short(windows),
        visit,
        progress=progress,
        with_samples=True,
        sensitivity=unguided,
    )
    return Costs(units, sum(others))


def load_or_compute_costs(
    job: Job, windows: np.ndarray, found: Callable[[str], Sensitivity], journal: Journal
) -> Costs:
    """The costs that an earlier run measured, or else new ones."""
    saved = journal.once("costs", job.notes, lambda _: measure_costs(job, windows, found).plain())
    return Costs.from_plain(saved)
