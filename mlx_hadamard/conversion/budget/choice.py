"""Chooses each layer's scheme from the measured costs, within the target's size."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ...errors import InputError
from ...model_file.layers import HOT_BITS
from ...quant.allocation import choose
from ...quant.codecs.registry import codec_of
from ..forecast.running import context_of, least_memory
from ..forecast.size_plan import SizePlan, copied_layers, extra_bytes, size_plan
from ..job import Job
from ..solve.plan import Allocation
from .costs import Costs, Unit

_DOUBT = 0.6  # the log of the largest factor by which a cost is tempered
_NOTHING_TO_CHOOSE = (
    "There are no bits to choose, because no layer of this model can be quantized: no group size "
    "divides their widths. Leave out --bpw and --size, or use --no-quantize."
)


def _tempered(units: list[Unit], experts: Collection[str]) -> list[list[tuple[int, float]]]:
    """Each unit's bytes and costs, with its cost for each weight drawn toward the usual one.

    On other text a layer matters half as much again, or a third less, and a bit that is wrongly
    taken quadruples its error. So only a clear difference should move bits. That between
    experts and the layers that every token passes is clear, so each kind has its own usual cost.
    """
    options = [list(unit.options.values()) for unit in units]
    sizes, costs = np.array([item[0] for item in options], np.float64).T  # all on the same bits
    logs = np.log(costs / sizes + 1e-300)
    routed = np.array([unit.paths[0] in experts for unit in units])
    for kind in set(routed):
        logs[routed == kind] -= np.median(logs[routed == kind])
    factors = np.exp(-_DOUBT * np.tanh(logs))
    return [
        [(size, cost * f) for size, cost in item] for item, f in zip(options, factors, strict=True)
    ]


def budget_bytes(job: Job) -> int:
    assert job.target.bpw is not None
    return math.floor(job.target.bpw * job.source.parameters / 8)


def _times_counted(job: Job, path: str) -> int:
    """`--size` is of all the files, and so counts a layer again where they hold a copy."""
    return 1 + bool(
        job.target.size and not job.source.layout.stage_of(path) and path in copied_layers(job)
    )


def _refuse_below(job: Job, least_bytes: int) -> None:
    if least_bytes <= budget_bytes(job):
        return
    least = f"--bpw {math.ceil(800 * least_bytes / job.source.parameters) / 100}"
    if job.target.use.memory:
        least = f"--fit {math.ceil(least_memory(job, least_bytes) / 1e7) / 100}GB"
        least += (
            f" at {context_of(job):,} tokens. A lower --context, or --kv-bits, leaves more room"
        )
    elif job.target.size:
        extra = extra_bytes(job)
        least = f"--size {math.ceil((least_bytes + extra + 1) / 1e4) / 100}MB"
        least += f", of which --text-only would drop {extra / 1e6:.1f} MB" * bool(extra)
    pinned = "With these --layer-bits, this" if job.target.layer_bits else "This"
    raise InputError(f"{pinned} model cannot be made smaller than {least}.")


def reach(job: Job, found: SizePlan) -> tuple[int, int]:
    """The least and the most bytes that a budget can give the quantized layers."""
    assert job.target.scheme is not None
    codec, least, most = codec_of(job.target.scheme), 0, 0
    for path, scheme in found.schemes.items():
        alternatives = {} if job.target.pinned(path) else codec.alternatives(found.infos[path])
        offered = (s for each in alternatives.values() for s in each)
        schemes = [s for s in offered if job.target.allows(s.bits)] or [scheme]
        sizes = [_times_counted(job, path) * found.layer_bytes(path, s) for s in schemes]
        least, most = least + min(sizes), most + max(sizes)
    return least, most


def check_budget(job: Job) -> None:
    """Refuse before any work a budget that the tensors alone would exceed."""
    found = size_plan(job)
    if not found.schemes:
        raise InputError(_NOTHING_TO_CHOOSE)
    _refuse_below(job, reach(job, found)[0] + sum(found.others.values()))


def _without_pinned(costs: Costs, job: Job) -> Costs:
    """The layers of `--layer-bits` leave their units, and count among the other bytes."""
    found, units, other_bytes = size_plan(job), [], costs.other_bytes
    for unit in costs.units:
        pinned = [path for path in unit.paths if job.target.pinned(path)]
        other_bytes += sum(_times_counted(job, path) * found.layer_bytes(path) for path in pinned)
        if free := tuple(path for path in unit.paths if path not in pinned):
            options = {}
            for allocation, (size, cost) in unit.options.items():
                left = size - sum(found.layer_bytes(path, allocation.scheme) for path in pinned)
                options[allocation] = left, cost * left / size
            units.append(replace(unit, paths=free, options=options))
    return Costs(units, other_bytes)


def _only_allowed(unit: Unit, job: Job) -> Unit:
    def allowed(option: Allocation) -> bool:
        widths = option.scheme.bits, *([HOT_BITS] if option.hot_rows else [])
        return all(map(job.target.allows, widths))

    return replace(unit, options={k: x for k, x in unit.options.items() if allowed(k)})


def choose_allocations(costs: Costs, job: Job) -> dict[str, Allocation]:
    """For each layer that can be quantized, unless `--layer-bits` names it."""
    if not costs.units:
        raise InputError(_NOTHING_TO_CHOOSE)
    costs = replace(costs, units=[_only_allowed(unit, job) for unit in costs.units])
    if job.target.layer_bits:
        costs = _without_pinned(costs, job)
    tempered = _tempered(costs.units, job.source.layout.experts_per_token) if costs.units else []
    options = [
        [(_times_counted(job, unit.paths[0]) * size, cost) for size, cost in item]
        for unit, item in zip(costs.units, tempered, strict=True)
    ]
    _refuse_below(job, costs.other_bytes + sum(min(item)[0] for item in options))
    chosen = choose(options, budget_bytes(job) - costs.other_bytes)
    return {
        path: list(unit.options)[index]
        for unit, index in zip(costs.units, chosen, strict=True)
        for path in unit.paths
    }
