"""The `convert` function: open, calibrate, solve, write, verify."""

import time
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from .. import kernels
from ..evaluate.scoring import score
from ..models.files import weight_bytes
from ..models.loading import Checkpoint, PathLike
from ..models.streaming import Streamed
from ..progress import Progress, silent
from ..team import Team
from .budget import allot, check_budget
from .calibration import Text, calibrate
from .card import Conversion, write_card
from .fusing import fuse_residual
from .job import Job
from .journal import Journal, fingerprint
from .notes import Notes
from .output import Workspace, workspace
from .recipe import Recipe, make_recipe
from .refine import refine
from .resources import check_resources
from .sampling import check_sampler
from .source import open_source, refuse_non_finite
from .stages import patch_model, solve_stages, write_model
from .targets import Allotment
from .upload import check_upload, upload
from .writer import copy_side_files

_TEXT = "text"


def _open(
    model: PathLike,
    revision: str | None,
    trusted: bool,
    recipe: Recipe,
    team: Team,
    progress: Progress,
) -> Job:
    notes = Notes(silent=team.rank > 0)
    original = open_source(model, revision, notes, trusted)
    source = fuse_residual(original, recipe, notes) if recipe.rotation == "fused" else original
    return Job(original, source, recipe, notes, team, progress)


def _start(job: Job, calibration: PathLike | None, work: Workspace | None) -> Journal:
    """Find what an earlier run finished, and refuse now what could not succeed."""
    files = [*job.original.checkpoint.folder.iterdir(), Path(calibration or "").expanduser()]
    folder = work.journal if work else None
    journal = Journal(folder, fingerprint((job.recipe, calibration), files), job.team)
    check_resources(job.source, job.recipe, job.team.size, folder, journal.size())
    if calibration is None or job.recipe.bpw:
        cure = "Give --calibration FILE" + ", and --bits instead of --bpw" * bool(job.recipe.bpw)
        check_sampler(job.original, cure)
    if job.recipe.bpw:
        check_budget(job)
    if journal.facts(_TEXT) is None:  # otherwise the earlier run has looked
        refuse_non_finite(job.original)
    return journal


def _solve(job: Job, calibration: PathLike | None, journal: Journal) -> Text:
    parts = journal.once(_TEXT, job.notes, partial(calibrate, job, calibration))
    text, allotted = Text(*(np.array(part, np.int32) for part in parts)), {}
    if job.recipe.bpw:
        found = journal.once("grids", job.notes, partial(allot, job, text.calibration))
        allotted = {path: Allotment(*each) for path, each in found.items()}
    solve_stages(job, text.calibration, allotted, journal)
    return text


def _write(job: Job, text: Text, journal: Journal, folder: Path) -> None:
    write_model(job, journal, folder)
    copy_side_files(folder, job.original)
    if job.recipe.refines and (patch := refine(job, folder, text, journal)):
        patch_model(job, journal, folder, patch)


def _verify(job: Job, folder: Path, windows: np.ndarray, target: Path, began: float) -> Conversion:
    """Read back what was written, and compare it with the original."""
    pair = Checkpoint.open(folder), job.original.checkpoint
    written, original = (Streamed(each, job.source.layout.blocks) for each in pair)
    check = score(written, windows, original, job.progress)
    assert check.kl is not None and check.top1_agreement is not None
    size = weight_bytes(folder)
    return Conversion(
        str(target), size, 8 * size / job.source.parameters, check.kl, check.top1_agreement,
        time.perf_counter() - began, tuple(job.notes.lines),
    )  # fmt: skip


@kernels.recycling_buffers(128 << 20)
def convert(
    model: PathLike,
    output: PathLike,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    mode: str = "affine",
    bpw: float | None = None,
    act_bits: int | None = None,
    quantize: bool = True,
    rotation: str = "online",
    effort: str = "default",
    calibration: PathLike | None = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    upload_repo: str | None = None,
    group: mx.distributed.Group | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Rotate and quantize a language model into a new folder.

    After an interruption, the same call goes on from the last finished block.

    Args:
        model: A folder or a hub name.
        output: The folder to make. It appears only when it is whole.
        bits: 2, 3, 4 (the default), 5, 6 or 8.
        group_size: Weights that share a scale: 32, 64 (the default) or 128.
        mode: "affine", or "mxfp4", "nvfp4" or "mxfp8", which fix the bits and the group size.
        bpw: Instead of those three: mixed precision, within this many bits for each weight.
        act_bits: 4 or 8: round the input of each layer in the blocks too.
        quantize: False only rotates.
        rotation: "online" transforms each layer's input at run time. "fused" rotates inside
            the weights, and "none" not at all: both make an ordinary MLX model.
        effort: "fast", "default", or "best", which also refits and distils the result.
        calibration: A text file or a data set's name. By default the model samples its own text.
        calibration_tokens: How many tokens to calibrate on. By default the effort decides.
        seed: Decides the signs and the calibration text.
        dtype: "float16", "bfloat16" or "float32" for what is not packed. None keeps the source's.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow the source's own tokenizer code to run.
        overwrite: Replace a model that is in `output`, once the new one is whole. Other
            files in that folder stay.
        upload_repo: A hub name under which to publish the result.
        group: Ranks that share the work. Each makes this call, and rank 0 writes.
        progress: Called with a stage's name, its finished steps and its total steps.
    """
    began, team, target = time.perf_counter(), Team(group), Path(output).expanduser()
    recipe = make_recipe(
        bits, group_size, mode, quantize, rotation, effort, calibration_tokens, seed, dtype, bpw,
        act_bits,
    )  # fmt: skip
    inputs, result = (model, calibration, "."), None
    with workspace(target, overwrite, inputs) if team.rank == 0 else nullcontext() as work:
        if work and upload_repo is not None:
            check_upload(upload_repo)
        job = _open(model, revision, trust_remote_code, recipe, team, progress or silent)
        if work:
            work.check(job.original.checkpoint.folder.iterdir())
        journal = _start(job, calibration, work)
        text = _solve(job, calibration, journal)
        if work:
            folder = work.fresh_model_folder()
            _write(job, text, journal, folder)
            result = _verify(job, folder, text.held_out, target, began)
            tokens = text.calibration.size
            origin = "the model's own samples" if calibration is None else Path(calibration).name
            write_card(folder, job.original, recipe, f"{tokens:,} tokens of {origin}", result)
            names = [path.name for path in folder.iterdir()]
            work.publish(folder)
    fields = team.from_first(result and asdict(result))
    if work and upload_repo is not None:
        upload(target, names, upload_repo)
    return Conversion(**fields | {"notes": tuple(fields["notes"])})
