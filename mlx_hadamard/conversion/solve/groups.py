"""Turns one stage's dense weights into the tensors that are stored."""

from collections.abc import Mapping

import mlx.core as mx
import numpy as np

from ... import kernels
from ...checkpoint.building import Weights
from ...errors import InputError
from ...kernels import Matrix, Scheme
from ...model_file.layers import TRANSFORM_TENSORS
from ...models.layers import EMBEDDINGS, EXPERTS
from ...quant.factors import DAMPING, Factors, factorize, plus_diagonal
from ...quant.feedback import for_noisy_inputs, matrices_at_once, quantize_each
from ...rotate.rows import Rows, Tensor, as_array, rows_of
from ..calibrate.layerwise import Stage
from ..calibrate.statistics import RoutedInputs
from ..job import Job
from ..notes import Notes
from ..rotation.groups import Group
from .hot import hot_tensors
from .plan import Plan

# A tied head is also read as an embedding, where the head's Hessian says nothing.
_TIED_DAMPING = 0.1


def _note_unseen(group: Group, experts: range, notes: Notes) -> None:
    if isinstance(group.statistics, RoutedInputs):
        for expert in np.flatnonzero(group.statistics.counts(experts) == 0):
            remark = "Rounded without data, because the router never picked them"
            notes.about(f"{group.paths[0].rpartition('.')[0]} expert {expert}", remark)


def _input_noise(group: Group, scheme: Scheme | None) -> mx.array | None:
    """The mean square of what rounding does to each channel of the calibration inputs."""
    if scheme is None or group.statistics is None:
        return None
    x = group.sample()
    return mx.square(kernels.transform(x, scheme=scheme) - x).mean(axis=0)


def _factors(
    hessian: mx.array | None, noise: mx.array | None, sizes: set[int], damping: float
) -> dict[int, Factors | None]:
    """By the size of the groups."""
    if hessian is None:
        return dict.fromkeys(sizes)
    hessian = hessian if noise is None else plus_diagonal(hessian, noise)
    return {size: factorize(hessian, size, damping) for size in sizes}


def _aim(matrix: Rows, noise: mx.array | None, factors: Factors | None, index: int) -> Rows:
    if noise is None or factors is None:
        return matrix
    return rows_of(for_noisy_inputs(matrix[:], noise, factors, index))


def quantize_group(stage: Stage, group: Group, plan: Plan, job: Job, notes: Notes) -> Weights:
    """The packed tensors of the group's layers. Each expert gets its own Hessian."""
    weights = {path: rows_of(stage.weights[f"{path}.weight"]) for path in group.paths}
    first, schemes = stage.modules[group.paths[0]], plan.schemes
    noise = _input_noise(group, plan.inputs.get(group.paths[0]))
    count = weights[group.paths[0]].shape[0] if isinstance(first, EXPERTS) else 1
    damping = _TIED_DAMPING if isinstance(first, EMBEDDINGS) else DAMPING
    sizes = {schemes[path].group_size for path in group.paths}
    step = min(matrices_at_once(len(x) // count, x.shape[-1]) for x in weights.values())
    parts: dict[str, list[Matrix]] = {path: [] for path in group.paths}
    tensors: Weights = {}

    def solve(experts: range) -> None:
        found = _factors(group.hessian(experts), noise, sizes, damping)
        for path, weight in weights.items():
            scheme, info = schemes[path], plan.infos[path]
            factors = found[scheme.group_size]
            matrices = [
                _aim(weight.matrix(expert, count), noise, factors, index)
                for index, expert in enumerate(experts)
            ]
            infos = list(map(info.of_matrix, experts))
            parts[path] += quantize_each(
                matrices, factors, scheme, job.dtype, infos=infos, ranks=job.ranks
            )
            if rows := plan.hot.get(path):
                extra = hot_tensors(
                    matrices[0],
                    parts[path][0],
                    factors,
                    token_counts=stage.token_counts,
                    count=rows,
                    dtype=job.dtype,
                )
                tensors.update({f"{path}.{name}": x for name, x in extra.items()})

    _note_unseen(group, range(count), notes)
    for start in range(0, count, step):
        solve(range(count)[start : start + step])
    for path in group.paths:
        for name in parts[path][0].tensors:
            stacked = mx.stack([part.tensors[name] for part in parts[path]])
            leading = weights[path].shape[:-2]  # experts, or the heads of latent attention
            tensors[f"{path}.{name}"] = stacked.reshape(*leading, -1, *stacked.shape[2:])
    return tensors


def stored(weights: Mapping[str, Tensor], precise: frozenset[str], dtype: mx.Dtype) -> Weights:
    """`weights` in `dtype`, except the transforms and the tensors named in `precise`."""
    result = {}
    for name, given in weights.items():
        kept = name in precise or name.rpartition(".")[2] in TRANSFORM_TENSORS
        tensor = as_array(given, mx.float32 if kept else dtype)
        mx.eval(tensor)  # it may still be on disk
        if mx.issubdtype(tensor.dtype, mx.floating) and not kept:
            tensor = tensor.astype(dtype)
            if (
                dtype == mx.float16
                and tensor.size
                and not mx.isfinite(mx.maximum(tensor.max(), -tensor.min()))
            ):
                raise InputError(f"{name} does not fit in float16. Use --dtype bfloat16.")
        result[name] = tensor
    mx.eval(result)
    return result
