"""Turns one stage's dense weights into the tensors that are stored."""

import mlx.core as mx

from ..errors import InputError
from ..kernels import Grid, Matrix
from ..models.building import Weights
from ..models.intercept import EXPERTS, TABLES
from ..portable import TRANSFORM_TENSORS
from ..quant.solver import DAMPING, Factor, factorize, quantize
from ..team import Team
from .notes import Notes
from .rotation import Group
from .stream import Stage

# A tied table is also read as an embedding, where the head's Hessian says nothing.
_TIED_DAMPING = 0.1


def _factor(
    stage: Stage, group: Group, expert: int, group_size: int, notes: Notes
) -> Factor | None:
    if group.statistics is None:
        return None
    first = group.paths[0]
    hessian = group.statistics.hessian(expert)
    if hessian is None:
        remark = "Rounded without data, because the router never picked them"
        notes.about(f"{first.rpartition('.')[0]} expert {expert}", remark)
        return None
    tied, hessian = isinstance(stage.modules[first], TABLES), group.to_new_basis(hessian)
    return factorize(hessian, group_size, _TIED_DAMPING if tied else DAMPING)


def _store(weights: Weights, path: str, parts: list[Matrix]) -> None:
    leading = weights[f"{path}.weight"].shape[:-1]
    for name in ("weight", "scales", "biases"):
        if getattr(parts[0], name) is not None:
            stacked = mx.concatenate([getattr(part, name) for part in parts])
            weights[f"{path}.{name}"] = stacked.reshape(*leading, -1)


def quantize_group(
    stage: Stage, group: Group, grids: dict[str, Grid], dtype: mx.Dtype, notes: Notes, team: Team
) -> None:
    """Replace the group's weights with packed ones. Each expert gets its own Hessian."""
    weights = {path: stage.weights[f"{path}.weight"] for path in group.paths}
    first = group.paths[0]
    count = len(weights[first]) if isinstance(stage.modules[first], EXPERTS) else 1
    parts: dict[str, list[Matrix]] = {path: [] for path in group.paths}
    for expert in range(count):
        sizes = {grids[path].group_size for path in group.paths}
        factors = {size: _factor(stage, group, expert, size, notes) for size in sizes}
        for path, weight in weights.items():
            matrix = weight.reshape(count, -1, weight.shape[-1])[expert]
            parts[path].append(
                quantize(matrix, factors[grids[path].group_size], grids[path], dtype, team)
            )
    for path in group.paths:
        _store(stage.weights, path, parts[path])


def refuse_overflow(stage: Stage) -> None:
    for paths, statistics in stage.inputs.items():
        if not mx.isfinite(statistics.energy()).all():
            raise InputError(
                f"The input of {paths[0]} is not finite: the source overflows in its own dtype. "
                "Save it as bfloat16 or float32."
            )


def note_half_overflow(stage: Stage, notes: Notes) -> None:
    """A CPU calibrates in float32, and would not show what a GPU will do in float16."""
    for paths, statistics in stage.inputs.items():
        if statistics.overflows_half:
            notes.about(paths[0], "Use --dtype bfloat16. On a GPU these inputs overflow float16")


def stored(weights: Weights, precise: frozenset[str], dtype: mx.Dtype) -> Weights:
    """`weights` in `dtype`, except the transforms and the tensors named in `precise`."""
    result = {}
    for name, tensor in weights.items():
        kept = name in precise or name.rpartition(".")[2] in TRANSFORM_TENSORS
        if mx.issubdtype(tensor.dtype, mx.floating) and not kept:
            tensor = tensor.astype(dtype)
            if dtype == mx.float16 and not mx.isfinite(tensor).all():
                raise InputError(f"{name} does not fit in float16. Use --dtype bfloat16.")
        result[name] = tensor
    mx.eval(result)
    return result
