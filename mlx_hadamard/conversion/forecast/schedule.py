"""The time of each stage of a conversion: its work, counted from shapes, at this device's rates.

The factors count passes. `python -m scripts.benchmarks.memory` times the same stages:
run it after changing one.
"""

import math
import time
from collections import defaultdict
from dataclasses import dataclass, replace

from ... import kernels
from ...kernels import Scheme
from ...kernels.gpu.tensor_cores.product import MOST_TOKENS
from ...models.families import family_of
from ...progress import Expected
from ...quant import feedback
from ..calibrate.backward import windows_differentiated_at_once
from ..calibrate.sampling import held_whole, sampler_bytes
from ..calibrate.statistics import SAMPLE_TOKENS
from ..check import held_out
from ..job import Job
from ..recipe import EFFORTS
from . import rates
from .memory import sampled_batches
from .sizes import Sizes, covariance_entries, refitted_paths, sizes_of, tokens_of_a_pass

_DISK_BYTES_PER_SECOND = 2e9
_READING_TOKENS = 128
_TRIED, _TRIED_ROWS = Scheme(4, 64), 64  # what a budget solves of each matrix to measure it
_CALLS_PER_MATRIX = 3  # with the norms, RoPE and attention around it
_CALLS_IN_A_GRADIENT = 30  # for each matrix: there, back, and the sums


@dataclass(frozen=True)
class _Clock:
    """Each method gives seconds."""

    sizes: Sizes
    paths: dict[str, list[str]]  # by stage
    building: float  # a model with lazy weights, in Python

    @property
    def _job(self) -> Job:
        return self.sizes.job

    def multiplying(self, count: float) -> float:
        return count * rates.multiplying(self._job.source.dtype)

    def passing(self, values: float) -> float:
        return values * rates.passing(self._job.source.dtype)

    def loading(self) -> float:
        """The whole source."""
        size = self._job.source.parameters * self.sizes.stored
        return self.building + size / _DISK_BYTES_PER_SECOND

    def running(self, stage: str, tokens: int) -> float:
        sizes, paths = self.sizes, self.paths[stage]
        attention = sizes.window * self._job.source.layout.width * bool(stage)
        products = self.multiplying(sizes.products(paths) + 2 * attention)
        return tokens * (products + self.passing(sizes.values(paths) / 2))

    def predicting(self, tokens: int) -> float:
        return sum(self.running(stage, tokens) for stage in self.paths)

    def _inputs(self, stage: str) -> list[str]:
        """A layer for each input that the stage has."""
        return [
            group[0] for group in self._job.source.layout.groups if group[0] in self.paths[stage]
        ]

    def recording(self, stage: str, tokens: int) -> float:
        """The Hessians."""
        sizes = self.sizes
        entries = (
            sizes.shape(p)[-1] ** 2 * sizes.experts_per_token.get(p, 1) for p in self._inputs(stage)
        )
        return self.multiplying(tokens * sum(entries) * 0.75)  # a CPU does only one triangle

    def calibrating(self, stage: str, tokens: int) -> float:
        """The head's logits are not computed. Fusing multiplies each matrix by a square one."""
        weights, source = self.sizes.weights(self.paths[stage]), self._job.source
        fusing = (source.residual_rotation is not None) * weights * source.layout.width
        passes = self.running(stage, tokens) * bool(stage) + self.recording(stage, tokens)
        return (
            weights * self.sizes.stored / _DISK_BYTES_PER_SECOND + passes + self.multiplying(fusing)
        )

    def differentiating(self, job: Job) -> float:
        """Each layer runs twice, and its input goes to the disk and back."""
        layout, windows = job.source.layout, job.differentiated_windows
        stream = len(layout.decoder_layers) * layout.width * self.sizes.computed
        products = self.multiplying(0.75 * covariance_entries(job, layout.shapes))
        each = 3.5 * self.predicting(1) + products + 3 * stream / _DISK_BYTES_PER_SECOND
        calls = (
            _CALLS_IN_A_GRADIENT * len(layout.shapes) * rates.streaming(job.source.dtype).each_call
        )
        batches = windows / windows_differentiated_at_once(layout, job.window)
        passes = math.ceil(windows * job.window / tokens_of_a_pass(job))
        return 2 * passes * self.loading() + windows * job.window * each + batches * calls

    def factoring(self, stage: str, every_expert: bool = True) -> float:
        total = 0.0
        for *stack, _, width in map(self.sizes.shape, self._inputs(stage)):
            one = 2 * width**2 * rates.factoring() + self.multiplying(width**3 / 2)
            total += one * (math.prod(stack) if every_expert else 1)
        return total

    def solving(self, stage: str, job: Job) -> float:
        total = self.passing(4 * self.sizes.weights(self.paths[stage]))  # balancing and rotating
        if (scheme := job.target.scheme) is None:
            return total
        if job.target.bpw and job.target.format.search_grows:
            scheme = replace(scheme, bits=min(max(round(job.target.bpw), 2), 8))
        for path in self.paths[stage]:
            *stack, rows, width = self.sizes.shape(path)
            rate = rates.solving(
                job.target.pinned(path) or scheme, job.calibration.effort, job.dtype
            )
            rows = math.ceil(rows / job.ranks.size)
            together = min(feedback.matrices_at_once(rows, width), math.prod(stack))
            calls = math.ceil(rows / feedback.rows_at_once(width)) / together
            column = (
                calls * rate.each_call + rows * rate.each_value + self.multiplying(rows * width / 2)
            )
            total += math.prod(stack) * width * column
        return total + self.factoring(stage)

    def trying(self, stage: str, job: Job) -> float:
        """A budget's trial pass. An affine matrix is tried at three group sizes."""
        assert job.target.scheme is not None
        paths, tokens = self.paths[stage], min(SAMPLE_TOKENS, job.calibration.tokens)
        rate = rates.solving(_TRIED, job.calibration.effort, job.dtype)
        column = rate.each_call + _TRIED_ROWS * (rate.each_value + self.multiplying(tokens))
        trial = self.factoring(stage, False) + column * sum(self.sizes.shape(p)[-1] for p in paths)
        tries = 1 if job.target.format.mixes_rates else 3
        return (
            self.calibrating(stage, tokens)
            + self.passing(4 * self.sizes.weights(paths))
            + tries * trial
        )

    def making_sampler(self) -> float:
        source = self._job.original
        rounding = 0 if held_whole(source) else rates.rounding_plainly(source.dtype)
        return self.loading() + source.parameters * rounding

    def sampling(self) -> list[float]:
        """The first and the second half of each batch. Each step reads the cache so far."""
        source, (batches, rows, cache) = self._job.original, sampled_batches(self.sizes)
        rate, steps = rates.streaming(source.dtype), self.sizes.window
        each_byte = rate.each_value / self.sizes.stored
        joined = kernels.on_cuda() and rows <= MOST_TOKENS and family_of(source.checkpoint.config)
        called = source.layout.decoder_layers if joined else source.layout.shapes
        calls = _CALLS_PER_MATRIX * len(called) * rate.each_call
        step = calls + sampler_bytes(source) * each_byte + self.predicting(rows)
        halves = (step + 2 * rows * cache * filled * each_byte for filled in (0.25, 0.75))
        return [steps / 2 * seconds for seconds in halves] * batches

    def scoring(self) -> float:
        """One model on the windows that are held out."""
        windows = EFFORTS[self._job.calibration.effort].held_out
        return self.scoring_passes * self.loading() + windows * self.predicting(self.sizes.window)

    @property
    def scoring_passes(self) -> int:
        at_once = held_out.windows_at_once(self._job.original, self.sizes.window)
        return math.ceil(EFFORTS[self._job.calibration.effort].held_out / at_once)


def _clock(job: Job) -> _Clock:
    began = time.perf_counter()
    job.source.checkpoint.plain_model()
    building, sizes = time.perf_counter() - began, sizes_of(job)
    return _Clock(
        sizes, {stage: sizes.paths(stage) for stage in job.source.layout.stages}, building
    )


def _solving(clock: _Clock, jobs: list[Job]) -> list[Expected]:
    """For the outputs of one source."""
    stages = []
    if (longest := max(jobs, key=lambda job: job.differentiated_windows)).differentiated_windows:
        stages.append(Expected("Measuring sensitivity", [clock.differentiating(longest)]))
    if budgeted := next((job for job in jobs if job.target.bpw), None):
        stages.append(
            Expected("Measuring errors", [clock.trying(s, budgeted) for s in clock.paths])
        )
    steps = [
        clock.calibrating(stage, clock.sizes.tokens)
        + sum(clock.solving(stage, job) for job in jobs)
        for stage in clock.paths
    ]
    return [*stages, Expected("Solving blocks", steps)]


def _finishing(clock: _Clock, job: Job) -> list[Expected]:
    stages, tokens, source = [], job.calibration.tokens, job.source
    if refitted_paths(job):
        # A layer runs twice whole, and twice in part for each of its inputs.
        text = tokens * (1 + job.calibration.refines)
        steps = [
            7 * clock.running(s, text) + 3 * clock.recording(s, text)
            + clock.solving(s, job) + clock.factoring(s)
            for s in source.layout.decoder_layers
        ]  # fmt: skip
        stages.append(Expected("Refitting blocks", steps))
    if job.calibration.refines:  # five versions of the model are validated
        stages.append(Expected("Distilling", [5 * clock.predicting(tokens) + 6 * clock.scoring()]))
    stages.append(Expected("Scoring", [2 * clock.scoring()]))
    if job.target.scheme:
        passes = clock.scoring_passes
        rounding = passes * source.parameters * rates.rounding_plainly(source.dtype)
        models = 1 if passes == 1 else 2  # the source's logits are kept from the last pass
        stages.append(Expected("Scoring stock rounding", [models * clock.scoring() + rounding]))
    if job.target.scheme and source.components.mtp:  # they are about as large as a decoder layer
        steps = [clock.running(s, tokens) for s in source.layout.decoder_layers]
        last = source.layout.stages[-2]
        solving = clock.calibrating(last, tokens) + clock.solving(last, job)
        stages.append(Expected("Solving MTP heads", [*steps, solving]))
    return stages


def schedule(jobs: list[Job]) -> list[Expected]:
    """The stages of `pipeline.run`, under the names by which they report their progress."""
    by_source = defaultdict(list)
    for job in jobs:
        by_source[id(job.source)].append(job)
    clocks = {key: _clock(same[0]) for key, same in by_source.items()}
    first, calibration = clocks[id(jobs[0].source)], jobs[0].calibration
    checking = 2 * first.loading() + first.predicting(_READING_TOKENS)
    stages = [Expected("Checking the source", [checking])]
    if calibration.text is None:
        opening, *rest = first.sampling()
        stages += [
            Expected("Sampling text", [first.making_sampler() + opening, *rest])
        ] * calibration.rounds
    for key, same in by_source.items():
        stages += _solving(clocks[key], same)
    return stages + [stage for job in jobs for stage in _finishing(clocks[id(job.source)], job)]
