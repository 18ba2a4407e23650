"""Turns one stage's dense weights into the tensors that are stored."""

import mlx.core as mx

from .. import kernels
from ..errors import InputError
from ..kernels import Grid, Matrix
from ..models.building import Weights
from ..models.intercept import EXPERTS, TABLES
from ..portable import TRANSFORM_TENSORS
from ..quant.solver import DAMPING, Factor, factorize, for_noisy_inputs, quantize
from .hot import hot_tensors
from .job import Job
from .notes import Notes
from .rotation import Group
from .stream import Stage
from .targets import Plan

# A tied table is also read as an embedding, where the head's Hessian says nothing.
_TIED_DAMPING = 0.1


def _hessian(group: Group, expert: int, notes: Notes) -> mx.array | None:
    hessian = group.hessian(expert)
    if hessian is None and group.statistics is not None:
        remark = "Rounded without data, because the router never picked them"
        notes.about(f"{group.paths[0].rpartition('.')[0]} expert {expert}", remark)
    return hessian


def _input_noise(group: Group, grid: Grid | None) -> mx.array | None:
    """The mean square of what rounding does to each channel of the calibration inputs."""
    if grid is None or group.statistics is None:
        return None
    x = group.sample()
    return mx.square(kernels.transform(x, grid=grid) - x).mean(axis=0)


def _store(weights: Weights, path: str, parts: list[Matrix]) -> None:
    leading = weights[f"{path}.weight"].shape[:-1]
    for name in ("weight", "scales", "biases"):
        if getattr(parts[0], name) is not None:
            stacked = mx.concatenate([getattr(part, name) for part in parts])
            weights[f"{path}.{name}"] = stacked.reshape(*leading, -1)


def quantize_group(
    stage: Stage,
    group: Group,
    plan: Plan,
    job: Job,
    notes: Notes,
) -> None:
    """Replace the group's weights with packed ones. Each expert gets its own Hessian."""
    weights = {path: stage.weights[f"{path}.weight"] for path in group.paths}
    first, grids = stage.modules[group.paths[0]], plan.grids
    noise = _input_noise(group, plan.inputs.get(group.paths[0]))
    count = len(weights[group.paths[0]]) if isinstance(first, EXPERTS) else 1
    damping = _TIED_DAMPING if isinstance(first, TABLES) else DAMPING
    parts: dict[str, list[Matrix]] = {path: [] for path in group.paths}
    for expert in range(count):
        matrices = {path: x.reshape(count, -1, x.shape[-1])[expert] for path, x in weights.items()}
        factors: dict[int, Factor] = {}
        if (hessian := _hessian(group, expert, notes)) is not None:
            hessian = hessian if noise is None else hessian + mx.diag(noise)
            sizes = {grids[path].group_size for path in group.paths}
            factors = {size: f for size in sizes if (f := factorize(hessian, size, damping))}
        del hessian
        for path, matrix in matrices.items():
            factor = factors.get(grids[path].group_size)
            if factor and noise is not None:
                matrix = for_noisy_inputs(matrix, noise, factor)
            parts[path].append(quantize(matrix, factor, grids[path], job.dtype, job.team))
            if rows := plan.hot.get(path):
                extra = hot_tensors(matrix, parts[path][0], factor, stage.token_counts, rows)
                stage.weights.update({f"{path}.{name}": x for name, x in extra.items()})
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
