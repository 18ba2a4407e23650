"""The counts from which memory, disk and time are estimated."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ... import kernels
from ...models.layers import EMBEDDINGS
from ...quant.covariance import slab_rows
from ..calibrate.backward import windows_of_a_pass
from ..job import Job


@dataclass(frozen=True)
class Sizes:
    """What the estimates are made of. All but the counts of tokens and weights are in bytes."""

    job: Job
    window: int
    tokens: int  # of calibration text, on this rank
    embeddings: list[str]
    recurrent: set[str]  # decoder layers
    stored: int  # one weight of the source
    computed: int  # one activation
    packed: float  # one weight of the result

    @property
    def experts_per_token(self) -> dict[str, int]:
        return self.job.source.layout.experts_per_token

    def paths(self, stage: str) -> list[str]:
        return self.job.source.layout.paths(stage)

    def shape(self, path: str) -> tuple[int, ...]:
        return self.job.source.layout.shapes[path]

    def weights(self, paths: list[str]) -> int:
        return sum(math.prod(self.shape(path)) for path in paths)

    def largest(self, paths: list[str]) -> int:
        return max((math.prod(self.shape(path)) for path in paths), default=0)

    def largest_stack(self, paths: list[str]) -> int:
        return self.largest([path for path in paths if path in self.experts_per_token])

    def values(self, paths: list[str]) -> int:
        return self.job.source.layout.values(p for p in paths if p not in self.embeddings)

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


def covariance_entries(job: Job, paths: Iterable[str]) -> int:
    """Of the covariances of these layers' gradients."""
    heights = (job.source.layout.shapes[path][-2] for path in paths if job.feeds_rows(path))
    return sum(rows * (slab_rows(rows) or 0) for rows in heights)


def tokens_of_a_pass(job: Job) -> int:
    """Those that the backward pass takes through all the layers before it starts on more."""
    return job.window * min(job.differentiated_windows, windows_of_a_pass(job.window))


def trained_size(job: Job) -> int:
    """The bytes of the values that distillation moves, in float32."""
    scheme = job.target.scheme
    if not scheme or not job.calibration.refines or job.target.format.trained_by_row:
        return 0  # a value for each row is next to nothing
    return 4 * len(job.target.format.trained) * job.source.parameters // scheme.group_size


def sizes_of(job: Job) -> Sizes:
    source, model = job.source, job.source.checkpoint.plain_model()
    modules = {path: m for path, m in model.named_modules() if path in source.layout.shapes}
    return Sizes(
        job=job,
        window=job.window,
        tokens=job.calibration.tokens // job.ranks.size,
        embeddings=[path for path, module in modules.items() if isinstance(module, EMBEDDINGS)],
        recurrent={
            source.layout.stage_of(path) for path, x in model.named_modules() if "A_log" in x
        },
        stored=source.dtype.size,
        computed=kernels.compute_dtype(source.dtype).size,
        packed=packed_size(job),
    )
