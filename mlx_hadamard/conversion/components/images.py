"""Calibration on images, whose rows of the residual stream look unlike those of any token.

mlx-vlm has the source answer a question about each image, and what enters the first decoder layer
is recorded. Those rows take the place of the opening of a window of text.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ...checkpoint.files import weight_bytes
from ...checkpoint.vision import load_with_tower, mlx_vlm, read_image
from ...errors import InputError
from ...kernels import free_memory
from ...kernels.reference import exact_matmul
from ...models.hooks import Hook, hooked
from ..job import Job
from ..journal import Journal

_ENTRY, _STAGE = "images", "Reading images"
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_QUESTIONS = (
    "What is shown here?",
    "Tell me about this picture.",
    "What stands out in this image, and why?",
    "Write a caption for this, and read out any text in it.",
)
_MOST_ANSWER_TOKENS = 128
_WINDOWS_PER_IMAGE = 2  # the others stay text


def image_files(job: Job) -> list[Path]:
    if job.calibration.images is None:
        return []
    folder = Path(job.calibration.images).expanduser()
    paths = folder.glob("[!.]*") if folder.is_dir() else ()
    if not (found := sorted(path for path in paths if path.suffix.lower() in _SUFFIXES)):
        raise InputError(f"{folder} is not a folder with images in it, such as PNG or JPEG files.")
    return found


def check_images(job: Job) -> None:
    """Refuse before any work what would fail after the text is sampled."""
    if not (files := image_files(job)):
        return
    if not job.original.components.towers:
        raise InputError("--calibration-images needs a vision tower, and the result has none.")
    for path in files:
        read_image(path)
    needed, free = weight_bytes(job.original.checkpoint.folder), free_memory()
    if needed > 0.9 * free:
        raise InputError(
            f"--calibration-images runs the whole source, which takes {needed / 1e9:.1f} GB, "
            f"and {free / 1e9:.1f} GB are free. Leave it out, or use a larger machine."
        )
    load_with_tower(job.original.checkpoint)  # its weights are lazy


def _conversation(
    model: nn.Module, processor: Any, path: Path, question: str, *, length: int, seed: int
) -> mx.array:
    """(at most `length`, width). What is too long loses its middle, which is inside the image."""
    seen: list[mx.array] = []

    def record(call: Hook, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        seen.append(x[0])
        return call(x, *args, **kwargs)

    vlm, most = mlx_vlm(), max(min(length // 3, _MOST_ANSWER_TOKENS), 1)
    prompt = vlm.apply_chat_template(processor, model.config, question, num_images=1)
    settings = dict(max_tokens=most, temperature=1.0, top_p=1.0, top_k=0, seed=seed)
    with hooked([(model.language_model.layers[0], record)]):
        for _ in vlm.stream_generate(model, processor, prompt, [read_image(path)], **settings):
            mx.eval(seen)
    rows, head = mx.concatenate(seen).astype(mx.float32), length // 4
    return rows if len(rows) <= length else mx.concatenate([rows[:head], rows[head - length :]])


def load_or_compute_images(job: Job, shape: Sequence[int], journal: Journal) -> dict[int, mx.array]:
    """By the index of a window among `shape[0]`, the rows that open it."""
    files, room = image_files(job), range(0, shape[0], _WINDOWS_PER_IMAGE)
    if not files:
        return {}
    if len(files) > len(room):
        job.notes.add(f"The calibration has room for only {len(room)} of the {len(files)} images.")
    if journal.read(_ENTRY):
        return {int(index): rows for index, rows in journal.tensors(_ENTRY).items()}
    model, processor = load_with_tower(job.original.checkpoint)
    q, found = job.source.residual_rotation, {}
    for number, (index, path) in enumerate(zip(room, files, strict=False)):
        job.progress(_STAGE, number, min(len(files), len(room)))
        question, seed = _QUESTIONS[number % len(_QUESTIONS)], job.calibration.seed + number
        rows = _conversation(model, processor, path, question, length=shape[1], seed=seed)
        found[index] = rows if q is None else exact_matmul(rows, q)
        mx.eval(found[index])
    job.progress(_STAGE, len(found), len(found))
    journal.save(_ENTRY, True, {str(index): rows for index, rows in found.items()})
    return found
