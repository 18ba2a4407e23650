"""The `convert` function: from a user's settings to a run of the pipeline."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import mlx.core as mx

from .. import kernels
from ..cache.installing import cache_bits
from ..checkpoint.loading import PathLike
from ..checkpoint.mtp import FOLDER_SUFFIX
from ..errors import InputError
from ..kernels.device import usable_memory
from ..progress import Countdown, Progress, silent
from ..ranks import Ranks
from ..text.documents import as_text
from ..validation import checks_arguments, in_bytes
from . import pipeline
from .arguments import Arguments, open_jobs
from .calibrate.saved import check_destination
from .forecast.estimate import estimate
from .forecast.memory import RECYCLED_BYTES
from .forecast.schedule import schedule
from .notes import Notes
from .outputs import outputs
from .pipeline import Place, Places
from .publish.upload import check_upload, upload
from .recipe import Use, make_calibration, make_target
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
    mtp_path: str | None  # the folder of the heads for multi-token prediction
    stock_bits_per_weight: float | None  # of what `mlx_lm.convert -q` makes at about this size
    stock_kl: float | None
    rotated: tuple[str, ...]
    kept: tuple[str, ...]  # beside the language model
    dropped: tuple[str, ...]


@checks_arguments
def convert(
    model: PathLike,
    output: PathLike,
    *,
    bits: int | Sequence[int] | None = None,
    group_size: int | None = None,
    mode: str = "affine",
    bpw: float | Sequence[float] | None = None,
    size: float | str | Sequence[float | str] | None = None,
    fit: float | str | None = None,
    only_bits: int | Sequence[int] | None = None,
    layer_bits: Mapping[str, int] | None = None,
    act_bits: int | None = None,
    quantize: bool = True,
    rotation: str = "online",
    keep_stream: bool | None = None,
    effort: str = "default",
    calibration: PathLike | Sequence[str] | None = None,
    calibration_tokens: int | None = None,
    calibration_images: PathLike | None = None,
    save_calibration: PathLike | None = None,
    text_only: bool = False,
    seed: int = 0,
    dtype: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    upload_repo: str | None = None,
    private: bool = False,
    memory_limit: float | str | None = None,
    dry_run: bool = False,
    context: int | None = None,
    kv_bits: int | None = None,
    group: mx.distributed.Group | None = None,
    progress: Progress | None = None,
) -> Any:
    """Rotate and quantize a language model into a new folder.

    After an interruption, the same call goes on from the last finished decoder layer.

    It returns what it made: the attributes are `path`, `bytes`, `bits_per_weight`, `kl`,
    `top1_agreement`, `seconds`, `notes`, `mtp_path`, `stock_bits_per_weight`, `stock_kl`,
    `rotated`, `kept` and `dropped`. If `bits`, `bpw` or `size` is a list, each entry gets a folder
    such as OUTPUT-3bit, all from one calibration, and it returns a list. Heads for multi-token
    prediction go to OUTPUT-mtp.

    Args:
        model: A folder or a hub name. A PEFT adapter, alone or beside weights, is merged.
        output: The folder to make. It appears only when it is whole.
        bits: 2, 3, 4 (the default), 5, 6 or 8. Trellis codes can also have 7.
        group_size: Weights that share a scale: 32, 64 (the default) or 128.
        mode: "affine"; "trellis", which is far closer at the same size but needs this package;
            or "mxfp4", "nvfp4" or "mxfp8", which fix the bits and the group size.
        bpw: Instead of bits and a group size: mixed precision, within this many bits a weight.
        size: The same, within this size of all the weight files: bytes, or such as "12GB".
        fit: The same, so that the model runs in this much memory. "auto" is this machine's.
        only_bits: The widths that `bpw`, `size` or `fit` may use, such as [4, 8].
        layer_bits: Bits for the layers whose paths match a pattern, such as {"lm_head": 8}.
            A budget counts them.
        act_bits: 4 or 8: round the input of each linear layer but the head too.
        quantize: False only rotates.
        rotation: "online" transforms each layer's input at run time. "fused" rotates inside
            the weights, and "none" not at all: both make an ordinary MLX model.
        keep_stream: With "fused", leave the hidden states as they are, for drafters and heads
            for multi-token prediction that read them. None does so if the source has such heads.
        effort: "fast", "default", or "best", which also refits and distils the result.
        calibration: A text file, a data set's name, or a list of strings. By default the model
            samples its own text.
        calibration_tokens: How many tokens to calibrate on. By default it follows the device.
        calibration_images: A folder of images to calibrate on as well. This needs mlx-vlm.
        save_calibration: A file for the calibration text. As `calibration`, it gives the same
            tokens again.
        text_only: Drop vision and audio towers, and heads for multi-token prediction. By default
            the towers are kept unquantized, and `bpw` counts only the language model.
        seed: Decides the signs and the calibration text.
        dtype: "float16", "bfloat16" or "float32" for what is not packed. None keeps the source's.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow the source's own tokenizer code to run.
        overwrite: Replace a model that is in `output`, once the new one is whole. Other
            files in that folder stay. With `upload_repo`, also replace another model there.
        upload_repo: A hub name under which to publish the result.
        private: Make that repository private.
        memory_limit: Plan and run as if the device had only this much: bytes, or such as "11GB".
        dry_run: Solve and write nothing, and download no weights. Return estimates instead:
            `bytes`, `bits_per_weight`, `convert_memory_bytes`, `disk_bytes`, `seconds` and
            `run_memory_bytes`.
        context: For `fit` and `dry_run`: the tokens to allow for. By default 4096.
        kv_bits: For `fit` and `dry_run`: the bits of the cache that will be used.
        group: Ranks that share the work. Each makes this call, and rank 0 writes.
        progress: Called with a stage's name, its finished steps and its total steps.
    """
    if private and upload_repo is None:
        raise InputError("--private is for --upload-repo. Give that too, or neither.")
    began, ranks, sizes = time.perf_counter(), Ranks(group), outputs(bits, bpw, size)
    if (context, kv_bits) != (None, None) and not dry_run and fit is None:
        flag = "--context" if context is not None else "--kv-bits"
        raise InputError(f"{flag} is for --fit and --dry-run. The model does not keep it.")
    cache_bits(kv_bits, None, None)
    memory = None if fit is None else usable_memory() if fit == "auto" else in_bytes(fit, "--fit")
    targets = [
        make_target(
            quantize=quantize,
            mode=mode,
            bits=each.bits,
            group_size=group_size,
            bpw=each.bpw,
            size=each.size,
            layer_bits=layer_bits,
            act_bits=act_bits,
            rotation=rotation,
            keep_stream=keep_stream,
            only_bits=[only_bits] if isinstance(only_bits, int) else only_bits or (),
            use=Use(context, kv_bits, memory),
            seed=seed,
            dtype=dtype,
        )
        for each in sizes
    ]
    request = Arguments(
        model=model,
        revision=revision,
        trusted=trust_remote_code,
        text_only=text_only,
        calibration=make_calibration(
            text=as_text(calibration),
            tokens=calibration_tokens,
            effort=effort,
            target=targets[0],
            images=calibration_images,
        ),
        save_calibration=None if save_calibration is None else Path(save_calibration).expanduser(),
        targets=targets,
        folders=[each.folder(Path(output).expanduser()) for each in sizes],
        overwrite=overwrite,
    )
    if request.save_calibration and ranks.rank == 0:
        check_destination(request.save_calibration, request.folders)
    limit = None if memory_limit is None else in_bytes(memory_limit, "--memory-limit")
    repos = [None if upload_repo is None else upload_repo + each.suffix for each in sizes]
    with kernels.holding_memory(limit), kernels.recycling_buffers(RECYCLED_BYTES):
        if dry_run:
            results: list[Any] = estimate(request)
        else:
            results = _run(request, repos, private, ranks, progress or silent, began)
    return results if sizes[0].suffix else results[0]


def _result(
    written: pipeline.Written, places: Places, path: Path, seconds: float
) -> dict[str, Any]:
    stock = written.stock
    return asdict(written.metrics) | {
        "path": str(path),
        "mtp_path": str(_beside(path)) if places.heads else None,
        "stock_bits_per_weight": stock and stock.bits_per_weight,
        "stock_kl": stock and stock.kl,
        "seconds": seconds,
        "notes": written.notes,
        **asdict(written.contents),
    }


def _beside(folder: Path) -> Path:
    """Where the heads for multi-token prediction go."""
    named = folder.resolve() if folder.name in ("", "..") else folder
    return named.with_name(named.name + FOLDER_SUFFIX)


def _run(
    request: Arguments,
    repos: list[str | None],
    private: bool,
    ranks: Ranks,
    progress: Progress,
    began: float,
) -> list[Conversion]:
    with ExitStack() as stack:

        def place(folder: Path, repo: str | None) -> Place:
            work = stack.enter_context(workspace(folder, request.overwrite, request.inputs))
            settings = {"private": private, "overwrite": request.overwrite}
            return Place(work, None if repo is None else check_upload(repo, **settings))

        models = list(map(place, request.folders, repos)) if ranks.rank == 0 else []
        jobs, outputs = open_jobs(request, Notes(silent=ranks.rank > 0), ranks, progress), []
        for index, (model, folder) in enumerate(zip(models, request.folders, strict=False)):
            repo = model.upload.repo if model.upload else None
            jobs[index] = job = replace(jobs[index], upload_repo=repo)
            has_heads = job.source.components.mtp
            heads = place(_beside(folder), repo and repo + FOLDER_SUFFIX) if has_heads else None
            outputs.append(Places(model, heads))
        try:
            if isinstance(progress, Countdown):
                progress.expect(schedule(jobs))
            written = pipeline.run(jobs, outputs)
        except (RuntimeError, MemoryError) as error:
            if failure := kernels.explain_failure(error):
                error.add_note(f"{failure} The same call goes on from here.")
            raise
        seconds = time.perf_counter() - began
        made = list(zip(written, outputs, request.folders, strict=False))
        results = ranks.from_first([_result(*each, seconds) for each in made])
        for model_written, places, _ in made:
            for each, files in zip(places.all, model_written.files, strict=True):
                if each.upload:
                    upload(each.work.output, files, each.upload)
    return [
        Conversion(**{k: tuple(x) if isinstance(x, list) else x for k, x in fields.items()})  # type: ignore[arg-type]
        for fields in results
    ]
