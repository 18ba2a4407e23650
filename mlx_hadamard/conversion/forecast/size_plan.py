"""What a conversion will store, worked out from shapes alone. No weight is read."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from ...checkpoint.building import dense_weights
from ...checkpoint.headers import FILE_BYTES, header_bytes_at_most, size_of_file
from ...kernels import Scheme
from ...models.families import family_of
from ...quant.codecs.protocol import MatrixInfo
from ...quant.codecs.registry import codec_of
from ..calibrate.layerwise import Stage
from ..calibrate.statistics import Moments
from ..components.finding import stored_extras
from ..components.writing import head_copy, stored_name
from ..job import Job
from ..notes import Notes
from ..rotation.attention import described_values
from ..rotation.groups import groups_of
from ..solve.plan import matrices, plan_stage

_MOST_PARTS = 10  # tensors of one layer, with its transform and its hot rows
_SHARD_SHARE = 1 << 30  # there is at most one more shard for so many bytes


@dataclass(frozen=True)
class SizePlan:
    """The language model. Under a budget, only the schemes of `--layer-bits` are final."""

    schemes: dict[str, Scheme]  # by the path of each layer that is quantized
    infos: dict[str, MatrixInfo]
    others: dict[str, int]  # the bytes of every other tensor, by name
    dtype: mx.Dtype

    def layer_bytes(self, path: str, scheme: Scheme | None = None) -> int:
        return codec_of(scheme or self.schemes[path]).stored_bytes(
            self.infos[path].shape, self.dtype
        )

    def tensors(self) -> dict[str, int]:
        """Bytes by name. All of a layer's packed data is counted under its `weight`."""
        sizes = dict(self.others)
        for path, scheme in self.schemes.items():
            sizes |= {f"{path}.{part}": 0 for part in codec_of(scheme).parts}
            sizes[f"{path}.weight"] = self.layer_bytes(path)
        return sizes


def _empty_stages(job: Job) -> list[Stage]:
    """The stages as solving will meet them, with lazy weights and empty statistics."""
    layout, model = job.source.layout, job.source.checkpoint.plain_model()

    def by_stage(items: Any) -> dict[str, dict[str, Any]]:
        sorted_items: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in items:
            sorted_items[layout.stage_of(name)][name] = value
        return sorted_items

    modules = by_stage(model.named_modules())
    weights = by_stage(dense_weights(model, job.source.dtype).items())
    groups = by_stage((group[0], group) for group in layout.groups)
    return [
        Stage(
            path=path,
            modules=modules[path],
            weights=weights[path],
            inputs={group: Moments() for group in groups[path].values()},
            read_directly=layout.read_directly,
            token_counts=np.ones(layout.vocabulary),
        )
        for path in layout.stages
    ]


def _transforms(stage: Stage, paths: list[str], job: Job) -> dict[str, int]:
    """The bytes of the tensors that `rotation/online.py` adds."""
    sizes = {}
    values = described_values(stage, family_of(job.source.checkpoint.config))
    for owner in (group.paths[0] for group in groups_of(stage, paths)):
        if not (values and owner in values.consumers) and owner in job.source.layout.shapes:
            width = job.source.layout.shapes[owner][-1]
            sizes[f"{owner}.signs"] = width * (1 if job.target.format.format_version >= 3 else 4)
            sizes[f"{owner}.input_scales"] = width * 2
    return sizes


def size_plan(job: Job) -> SizePlan:
    schemes: dict[str, Scheme] = {}
    infos: dict[str, MatrixInfo] = {}
    others, notes = {}, Notes(silent=True)
    for stage in _empty_stages(job):
        plan = plan_stage(stage, job, {}, notes)
        schemes |= plan.schemes
        infos |= plan.infos
        for name, x in stage.weights.items():
            assert isinstance(x, mx.array)
            cast = mx.issubdtype(x.dtype, mx.floating) and name not in job.source.precise
            if name.removesuffix(".weight") not in plan.schemes:
                others[name] = x.size * (job.dtype.size if cast else x.itemsize)
        if job.target.plan.at_run_time:
            paths = list(plan.schemes) if job.target.scheme else matrices(stage, notes)
            others |= _transforms(stage, paths, job)
    return SizePlan(schemes, infos, others, job.dtype)


def language_file_bytes(job: Job, found: SizePlan) -> int:
    """Of the language model's weight files, if each layer gets its scheme in the outline."""
    return size_of_file({stored_name(job.source, k): n for k, n in found.tensors().items()})


def copied_layers(job: Job) -> list[str]:
    """Those that the files hold twice. A model with a model file needs no copy."""
    return [] if job.target.has_model_file else list(head_copy(job))


def extra_bytes(job: Job) -> int:
    """At most this much of the weight files is outside a budget, but for the copied layers' data.

    That is the towers, and what they add to headers.
    """
    source, components = job.source, job.source.components
    if not components.towers:
        return 0
    stored, total = stored_extras(source.checkpoint), 0
    for name, origin in components.towers.items():
        x = stored[origin]
        width = job.dtype.size if mx.issubdtype(x.dtype, mx.floating) else x.itemsize
        total += x.size * width + header_bytes_at_most(name)
    names = dense_weights(source.checkpoint.plain_model(), source.dtype)
    prefix = max(len(stored_name(source, name)) - len(name) for name in names)
    total += max(prefix, 0) * (len(names) + _MOST_PARTS * len(source.layout.shapes))
    for path in copied_layers(job):
        total += _MOST_PARTS * header_bytes_at_most(stored_name(source, path))
    return total + FILE_BYTES * (2 + total // _SHARD_SHARE)
