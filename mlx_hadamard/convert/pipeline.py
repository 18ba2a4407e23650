"""The `convert` function: open, calibrate, solve, write, verify."""

import time
from pathlib import Path

from .. import kernels
from ..evaluate.scoring import score
from ..models.loading import Checkpoint, PathLike
from ..progress import Progress, silent
from .calibration import calibrate
from .card import Conversion, write_card
from .fusing import check_fusable
from .notes import Notes
from .recipe import make_recipe
from .source import open_source
from .stages import write_model
from .staging import check_output, staged
from .upload import check_upload, upload
from .writer import copy_side_files


@kernels.recycling_buffers()
def convert(
    model: PathLike,
    output: PathLike,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    mode: str = "affine",
    quantize: bool = True,
    rotation: str = "online",
    effort: str = "default",
    calibration: PathLike | None = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
    dtype: str | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    upload_repo: str | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Rotate and quantize a language model into a new folder.

    Args:
        model: A folder or a hub name.
        output: The folder to make. It appears only when it is whole.
        bits: 2, 3, 4 (the default), 5, 6 or 8.
        group_size: Weights that share a scale: 32, 64 (the default) or 128.
        mode: "affine", or "mxfp4", "nvfp4" or "mxfp8", which fix the bits and the group size.
        quantize: False only rotates.
        rotation: "online" transforms each layer's input at run time. "fused" rotates inside
            the weights, and "none" not at all: both make an ordinary MLX model.
        effort: "fast" or "default".
        calibration: A text file or a data set's name. By default the model samples its own text.
        calibration_tokens: How many tokens to calibrate on. By default the effort decides.
        seed: Decides the signs and the calibration text.
        dtype: "float16", "bfloat16" or "float32" for what is not packed. None keeps the source's.
        revision: A branch, tag or commit on the hub.
        overwrite: Replace a model that is in `output`, once the new one is whole.
        upload_repo: A hub name under which to publish the result.
        progress: Called with a stage's name, its finished steps and its total steps.
    """
    began, notes, progress = time.perf_counter(), Notes(), progress or silent
    recipe = make_recipe(
        bits, group_size, mode, quantize, rotation, effort, calibration_tokens, seed, dtype
    )
    target = Path(output).expanduser()
    given = [Path(path).expanduser() for path in (model, calibration, ".") if path is not None]
    check_output(target, overwrite, filter(Path.exists, given))
    if upload_repo is not None:
        check_upload(upload_repo)
    source = open_source(model, revision, notes)
    if rotation == "fused":
        check_fusable(source.checkpoint.config)
    check_output(target, overwrite, source.checkpoint.folder.iterdir())

    with staged(target, overwrite) as folder:
        text = calibrate(source, calibration, recipe, notes, progress)
        size = write_model(folder, source, recipe, text.windows, notes, progress)
        copy_side_files(folder, source)

        written = Checkpoint.open(folder)
        check = score(written.model(), text.held_out, source.checkpoint.model(), progress)
        assert check.kl is not None and check.top1_agreement is not None
        result = Conversion(
            str(target), size, 8 * size / source.parameters, check.kl, check.top1_agreement,
            time.perf_counter() - began, tuple(notes.lines),
        )  # fmt: skip
        origin = "the model's own samples" if calibration is None else Path(calibration).name
        described = f"{text.windows.size:,} tokens of {origin}"
        write_card(folder, source, recipe, described, result, "model_file" in written.config)
    if upload_repo is not None:
        upload(target, upload_repo)
    return result
