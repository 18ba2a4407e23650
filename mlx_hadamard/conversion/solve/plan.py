"""Decides which tensors are quantized, and by which scheme."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.nn as nn

from ...kernels import Scheme
from ...models.families import family_of
from ...models.layers import EXPERTS, LINEARS, ROTATABLE
from ...quant.codecs.registry import codec_of, scheme_of
from ..calibrate.layerwise import Stage
from ..notes import Notes
from ..recipe import Target
from ..source.opening import Source

_ROUTER_NAMES = {"gate", "router", "shared_expert_gate", "wg"}


class Allotment(NamedTuple):
    """What a budget gives one layer."""

    scheme: Scheme
    hot_rows: int = 0


@dataclass(frozen=True)
class Plan:
    """By the path of each layer that is quantized."""

    schemes: dict[str, Scheme]
    inputs: dict[str, Scheme]  # of those that round their input
    hot: dict[str, int]  # the number of hot rows, of those that have some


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
    stage: Stage, asked: Scheme, allotted: dict[str, Allotment], notes: Notes
) -> dict[str, Scheme]:
    """Each layer's scheme: the allotted one, the one asked for, or the nearest that fits it."""
    chosen = {}
    for path in matrices(stage, notes):
        *_, width = shape = stage.weights[f"{path}.weight"].shape
        if path in allotted:
            chosen[path] = allotted[path].scheme
        elif (scheme := codec_of(asked).fitted(shape)) is None:
            notes.about(path, f"Left unquantized, because no group size divides the width {width}")
        else:
            chosen[path], size = scheme, scheme.group_size
            if size != asked.group_size:
                notes.about(path, f"Quantized in groups of {size}, because the width is {width}")
    return chosen


def _input_schemes(stage: Stage, schemes: dict[str, Scheme], bits: int) -> dict[str, Scheme]:
    chosen = {}
    for path, scheme in schemes.items():
        rounding = codec_of(scheme).input_scheme(bits, stage.weights[f"{path}.weight"].shape[-1])
        if rounding and isinstance(stage.modules[path], (*LINEARS, *EXPERTS)):
            chosen[path] = rounding
    return chosen


def plan_stage(stage: Stage, target: Target, allotted: dict[str, Allotment], notes: Notes) -> Plan:
    schemes = _schemes(stage, target.scheme, allotted, notes) if target.scheme else {}
    bits = target.act_bits if stage.path else None  # the head's input stays precise
    hot = {path: each.hot_rows for path, each in allotted.items() if each.hot_rows}
    return Plan(schemes, _input_schemes(stage, schemes, bits) if bits else {}, hot)


def last_linear(source: Source, stage: str) -> str | None:
    """The linear whose output is the last that a decoder layer adds to the residual stream."""
    family = family_of(source.checkpoint.config)
    if family is None or family.mlp.post_norm or not source.layout.chained:
        return None
    path = f"{stage}.{family.mlp.module}.{family.mlp.output}"
    return path if len(source.layout.shapes.get(path, ())) == 2 else None
