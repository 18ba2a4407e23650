"""The `convert` function: from a user's settings to a run of the pipeline."""

import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import mlx.core as mx

from .. import kernels
from ..checkpoint.loading import PathLike
from ..progress import Progress, silent
from ..ranks import Ranks
from . import pipeline
from .job import Job
from .memory import RECYCLED_BYTES
from .notes import Notes
from .recipe import make_calibration, make_target
from .rotation.fusing import fuse_residual
from .source.opening import open_source
from .write.upload import check_upload, upload
from .write.workspace import workspace


@dataclass(frozen=True)
class Conversion:
    """What `convert` made. `kl` is in nats, on text that calibration did not see.

    `bytes` is of all the weight files, and `bits_per_weight` of the language model alone.
    """

    path: str
    bytes: int
    bits_per_weight: float
    kl: float
    top1_agreement: float
    seconds: float
    notes: tuple[str, ...]


@kernels.recycling_buffers(RECYCLED_BYTES)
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
    calibration_images: PathLike | None = None,
    text_only: bool = False,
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

    After an interruption, the same call goes on from the last finished decoder layer.

    Args:
        model: A folder or a hub name.
        output: The folder to make. It appears only when it is whole.
        bits: 2, 3, 4 (the default), 5, 6 or 8. Trellis codes can also have 7.
        group_size: Weights that share a scale: 32, 64 (the default) or 128.
        mode: "affine"; "trellis", which is far closer at the same size but needs this package;
            or "mxfp4", "nvfp4" or "mxfp8", which fix the bits and the group size.
        bpw: Instead of bits and a group size: mixed precision, within this many bits a weight.
        act_bits: 4 or 8: round the input of each linear layer but the head too.
        quantize: False only rotates.
        rotation: "online" transforms each layer's input at run time. "fused" rotates inside
            the weights, and "none" not at all: both make an ordinary MLX model.
        effort: "fast", "default", or "best", which also refits and distils the result.
        calibration: A text file or a data set's name. By default the model samples its own text.
        calibration_tokens: How many tokens to calibrate on. By default the effort decides.
        calibration_images: A folder of images to calibrate on as well. This needs mlx-vlm.
        text_only: Drop vision and audio towers, and heads for multi-token prediction. By default
            they are kept unquantized, and `bpw` counts only the language model.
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
    began, ranks, path = time.perf_counter(), Ranks(group), Path(output).expanduser()
    target = make_target(
        quantize=quantize,
        mode=mode,
        bits=bits,
        group_size=group_size,
        bpw=bpw,
        act_bits=act_bits,
        rotation=rotation,
        seed=seed,
        dtype=dtype,
    )
    measured = make_calibration(
        text=calibration,
        tokens=calibration_tokens,
        effort=effort,
        target=target,
        images=calibration_images,
    )
    inputs, notes = (model, calibration, calibration_images, "."), Notes(silent=ranks.rank > 0)
    with workspace(path, overwrite, inputs) if ranks.rank == 0 else nullcontext() as work:
        if work and upload_repo is not None:
            upload_repo = check_upload(upload_repo)
        original = open_source(
            model, notes, revision=revision, trusted=trust_remote_code, text_only=text_only
        )
        fused = target.rotation == "fused"
        job = Job(
            original=original,
            source=fuse_residual(original, target, notes) if fused else original,
            calibration=measured,
            target=target,
            notes=notes,
            ranks=ranks,
            progress=progress or silent,
            upload_repo=upload_repo,
        )
        try:
            published = pipeline.run(job, work)
        except (RuntimeError, MemoryError) as error:
            if failure := kernels.explain_failure(error):
                error.add_note(f"{failure} The same call goes on from here.")
            raise
    seconds, result = time.perf_counter() - began, None
    if published:
        result = asdict(published.verdict) | {"path": str(path), "seconds": seconds}
    fields = ranks.from_first(result)
    if published and upload_repo is not None:
        upload(path, published.files, upload_repo)
    return Conversion(**fields | {"notes": tuple(fields["notes"])})
