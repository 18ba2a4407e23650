"""Decides which tensors are quantized, and by which scheme."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import mlx.nn as nn

from ...kernels import Scheme
from ...models.layers import EXPERTS, LINEARS, ROTATABLE
from ...quant.codecs.protocol import MatrixInfo
from ...quant.codecs.registry import codec_of, scheme_of
from ..calibrate.layerwise import Stage
from ..job import Job
from ..notes import Notes
from ..recipe import Target
from ..rotation.groups import RowChange
from .matrix_info import matrix_info

_ROUTER_NAMES = {"gate", "router", "shared_expert_gate", "wg"}


class Allocation(NamedTuple):
    """What a budget gives one layer."""

    scheme: Scheme
    hot_rows: int = 0


@dataclass(frozen=True)
class Plan:
    """By the path of each layer that is quantized."""

    schemes: dict[str, Scheme]
    infos: dict[str, MatrixInfo]
    inputs: dict[str, Scheme]  # of those that round their input
    hot: dict[str, int]  # the number of hot rows, of those that have some

    def with_rows(self, changes: dict[str, RowChange]) -> "Plan":
        changed = {
            path: replace(info, covariance=changes[path](info.covariance))
            for path, info in self.infos.items()
            if path in changes and info.covariance
        }
        return replace(self, infos=self.infos | changed)


def _quantizable(module: nn.Module) -> bool:
    return (
        isinstance(module, ROTATABLE) or hasattr(module, "to_quantized") or bool(scheme_of(module))
    )


def matrices(stage: Stage, notes: Notes) -> list[str]:
    """The layers to rotate and quantize. Routers stay: they are tiny, and an error there picks
    another expert."""
    for path in stage.read_directly & stage.modules.keys():
        notes.about(path, "Left as they are, because the architecture reads their weights itself")
    routed = any(isinstance(module, EXPERTS) for module in stage.modules.values())
    return sorted(
        path
        for path, module in stage.modules.items()
        if _quantizable(module)
        and path not in stage.read_directly
        and not (routed and _ROUTER_NAMES & set(path.split(".")))
    )


def _schemes(
    infos: dict[str, MatrixInfo], target: Target, allocated: dict[str, Allocation], notes: Notes
) -> dict[str, Scheme]:
    """Each layer's scheme: the allocated one, the one asked for, or the nearest that fits it."""
    chosen = {}
    for path, info in infos.items():
        asked = target.pinned(path) or target.scheme
        assert asked is not None
        scheme = allocated[path].scheme if path in allocated else codec_of(asked).fitted(info)
        width = info.shape[-1]
        if scheme is None:
            notes.about(path, f"Left unquantized, because no group size divides the width {width}")
            continue
        chosen[path], size = scheme, scheme.group_size
        if type(codec_of(scheme)) is not type(codec_of(asked)):
            notes.about(path, "Quantized in MLX's affine format, because no trellis band fits them")
        elif size != asked.group_size and path not in allocated:
            notes.about(path, f"Quantized in groups of {size}, because the width is {width}")
    return chosen


def _input_schemes(stage: Stage, schemes: dict[str, Scheme], bits: int) -> dict[str, Scheme]:
    chosen = {}
    for path, scheme in schemes.items():
        rounding = codec_of(scheme).input_scheme(bits, stage.weights[f"{path}.weight"].shape[-1])
        if rounding and isinstance(stage.modules[path], (*LINEARS, *EXPERTS)):
            chosen[path] = rounding
    return chosen


def plan_stage(stage: Stage, job: Job, allocated: dict[str, Allocation], notes: Notes) -> Plan:
    if job.target.scheme is None:
        return Plan(schemes={}, infos={}, inputs={}, hot={})
    infos = {path: matrix_info(stage, path, job) for path in matrices(stage, notes)}
    kept = {path: scheme for path, scheme in job.kept_experts.items() if path in infos}
    for path in kept:
        notes.about(path, "Kept in MXFP4, as the source has them")
    rounded = {path: info for path, info in infos.items() if path not in kept}
    schemes = _schemes(rounded, job.target, allocated, notes) | kept
    bits = job.target.act_bits if stage.path else None  # the head's input stays precise
    return Plan(
        schemes=schemes,
        infos=infos,
        inputs=_input_schemes(stage, schemes, bits) if bits else {},
        hot={path: each.hot_rows for path, each in allocated.items() if each.hot_rows},
    )
