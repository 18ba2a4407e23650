"""The counts from which memory, disk and time are estimated."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from ... import kernels
from ...models.hooks import Hook, hooked
from ...models.layers import EMBEDDINGS, EXPERTS
from ..job import Job


@dataclass(frozen=True)
class Sizes:
    """What the estimates are made of. All but the counts of tokens and weights are in bytes."""

    job: Job
    window: int
    tokens: int  # of calibration text, on this rank
    embeddings: list[str]
    experts_per_token: dict[str, int]  # by the path of each stack of experts
    recurrent: set[str]  # decoder layers
    stored: int  # one weight of the source
    computed: int  # one activation
    packed: float  # one weight of the result

    def paths(self, stage: str) -> list[str]:
        layout = self.job.source.layout
        return [path for path in layout.shapes if layout.stage_of(path) == stage]

    def shape(self, path: str) -> tuple[int, ...]:
        return self.job.source.layout.shapes[path]

    def weights(self, paths: list[str]) -> int:
        return sum(math.prod(self.shape(path)) for path in paths)

    def largest(self, paths: list[str]) -> int:
        return max((math.prod(self.shape(path)) for path in paths), default=0)

    def largest_stack(self, paths: list[str]) -> int:
        return self.largest([path for path in paths if path in self.experts_per_token])

    def values(self, paths: list[str]) -> int:
        """How many values these layers read and give for one token."""
        layers = (path for path in paths if path not in self.embeddings)
        return sum(sum(self.shape(p)[-2:]) * self.experts_per_token.get(p, 1) for p in layers)

    def products(self, paths: list[str]) -> int:
        """How many multiplications these layers make for one token."""
        called = set().union(*self.job.source.layout.groups)
        each = ((self.shape(p), self.experts_per_token.get(p, 1)) for p in paths if p in called)
        return sum(math.prod(shape[-2:]) * times for shape, times in each)

    @property
    def logits(self) -> int:
        """Those of one token."""
        return self.job.source.layout.vocabulary * self.computed


def packed_size(job: Job) -> float:
    """The bytes of one weight of the result, with its share of the scales."""
    scheme = job.target.scheme
    return (job.target.bpw or (scheme.bits + 0.5 if scheme else 8 * job.dtype.size)) / 8


def refitted_paths(job: Job) -> list[str]:
    """The layers that are solved twice: the decoder layers' linears, but no experts."""
    layout = job.source.layout
    paths = layout.shapes if job.refits and layout.chained else ()
    return [path for path in paths if layout.stage_of(path) and len(layout.shapes[path]) == 2]


def trained_size(job: Job) -> int:
    """The bytes of the values that distillation moves, in float32."""
    scheme = job.target.scheme
    if not scheme or not job.calibration.refines or job.target.format.trained_by_row:
        return 0  # a value for each row is next to nothing
    return 4 * len(job.target.format.trained) * job.source.parameters // scheme.group_size


def sizes_of(job: Job) -> Sizes:
    source, per_token = job.source, {}
    model = source.checkpoint.plain_model()
    modules = {path: m for path, m in model.named_modules() if path in source.layout.shapes}

    def count(path: str, call: Hook, x: mx.array, indices: mx.array, *args: Any, **kw: Any) -> Any:
        per_token[path] = indices.size // 2
        return call(x, indices, *args, **kw)

    with hooked((m, partial(count, p)) for p, m in modules.items() if isinstance(m, EXPERTS)):
        model(mx.zeros((1, 2), mx.int32))  # lazily
    return Sizes(
        job=job,
        window=job.window,
        tokens=job.calibration.tokens // job.ranks.size,
        embeddings=[path for path, module in modules.items() if isinstance(module, EMBEDDINGS)],
        experts_per_token=per_token,
        recurrent={
            source.layout.stage_of(path) for path, x in model.named_modules() if "A_log" in x
        },
        stored=source.dtype.size,
        computed=kernels.compute_dtype(source.dtype).size,
        packed=packed_size(job),
    )
