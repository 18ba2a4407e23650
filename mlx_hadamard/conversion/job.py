"""What every step of a conversion works with."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from ..kernels import Scheme, on_cpu
from ..models.settings import context_limit
from ..progress import Progress
from ..ranks import Ranks
from .notes import Notes
from .recipe import EFFORTS, TOKENS_PER_COLUMN, Calibration, Target
from .source.opening import Source
from .source.packed import kept_experts

_LEAST_GUIDING_TOKENS = 4096  # the gradients of fewer are mostly noise
# Tokens, by default. Each takes several times as long as in the solver's own pass.
_DIFFERENTIATED, _BRIEFLY_DIFFERENTIATED = 64 * 512, 16 * 512
_WIDEST_REFITTED = 1280  # by default. Refitting holds the whole of the quantized model


@dataclass(frozen=True, kw_only=True)
class Job:
    original: Source
    # The original, or for a portable output that restated for stock mlx-lm, and with its residual
    # stream rotated.
    source: Source
    calibration: Calibration
    target: Target
    notes: Notes
    ranks: Ranks
    progress: Progress
    upload_repo: str | None = None  # the name by which the model card calls the result
    save_calibration: Path | None = None
    overwrite: bool = False

    @property
    def window(self) -> int:
        """The length of the windows of calibration text."""
        usual = EFFORTS[self.calibration.effort].window
        limit = context_limit(self.original.checkpoint.config)
        return min(usual, self.calibration.tokens, limit or usual)

    @property
    def dtype(self) -> mx.Dtype:
        return self.target.dtype or self.original.dtype

    @property
    def kept_experts(self) -> dict[str, Scheme]:
        """The layers that stay in the source's own scheme, neither rotated nor scaled."""
        return kept_experts(self.source.mxfp4_experts, self.target)

    @property
    def refits(self) -> bool:
        """Whether the decoder layers are solved a second time, in sequence.

        A portable output has the most to gain, so a narrow one is by default.
        """
        calibration, target = self.calibration, self.target
        width = self.source.layout.width
        enough = width <= min(calibration.tokens / TOKENS_PER_COLUMN, _WIDEST_REFITTED)
        portable = target.plan.in_weights and target.scheme and not calibration.images
        return calibration.refines or bool(portable and enough and calibration.effort != "fast")

    @property
    def guides_solver(self) -> bool:
        """Whether the solver weighs tokens by their gradients, and feeds errors between rows."""
        enough = self.calibration.tokens >= _LEAST_GUIDING_TOKENS
        return bool(self.target.scheme and enough and self.calibration.effort != "fast")

    def feeds_rows(self, path: str) -> bool:
        """Experts have too few tokens each. Those that write to the stream share a covariance,
        unless their codec scales each one's rows in its own way."""
        layout = self.source.layout
        *stack, rows, _ = layout.shapes[path]
        shared = rows == layout.width and not self.target.format.uses_gradients
        return self.guides_solver and bool(layout.stage_of(path)) and (shared or not stack)

    @property
    def differentiated_windows(self) -> int:
        """On how many of the first calibration windows the source's sensitivity is measured."""
        tokens, fast = self.calibration.tokens, self.calibration.effort == "fast"
        if not (self.calibration.asked or self.calibration.refines):
            brief = on_cpu() and self.target.plan.at_run_time  # a portable output gains far more
            tokens = min(tokens, _BRIEFLY_DIFFERENTIATED if brief else _DIFFERENTIATED)
        wanted = not fast if self.target.format.uses_gradients else self.target.bpw
        possible = self.source.layout.decoder_layers  # some architectures only call their parts
        return -(-tokens // self.window) if possible and (self.guides_solver or wanted) else 0

    @property
    def without_gradients(self) -> str:
        """The flags that avoid that."""
        target, by_effort = self.target, self.target.format.uses_gradients
        budget = "--fit" if target.use.memory else "--size" if target.size else "--bpw"
        flags = ["--effort fast"] if self.guides_solver or by_effort else []
        return " and ".join(
            flags + [f"--bits instead of {budget}"] * bool(target.bpw and not by_effort)
        )
