"""Puts the kept parts into the output."""

from collections.abc import Iterator
from pathlib import Path

from ...checkpoint.building import Weights
from ...checkpoint.files import MTP_FILE, weight_files
from ...checkpoint.headers import read_header, stored_tensors
from ...models.wrappers import wrapped_name
from ..job import Job
from ..journal import Journal
from ..source.opening import Source
from ..write.shards import join_files
from .tensors import mtp_tensors, tower_tensors

_TOWERS, _MTP = "towers", "mtp"
_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


def _save(journal: Journal, name: str, chunks: Iterator[Weights]) -> None:
    entries = []
    for number, chunk in enumerate(chunks):
        entries.append(f"{name}-{number}")
        journal.save(entries[-1], True, chunk)
        chunk.clear()  # before the next is read
    journal.save(name, entries)


def save_towers(job: Job, journal: Journal) -> None:
    _save(journal, _TOWERS, tower_tensors(job.source, job.dtype))


def saved_towers(journal: Journal) -> list[Path]:
    return list(map(journal.path, journal.read(_TOWERS)))


def write_mtp(job: Job, journal: Journal, folder: Path) -> None:
    """Readers tell by the file's format whether its norms are stored less one, so that stays."""
    if not (names := job.source.components.mtp):
        return
    _save(journal, _MTP, mtp_tensors(job.source, job.dtype))
    origin = stored_tensors(weight_files(job.source.checkpoint.folder))[names[0]].file
    convention = (read_header(origin)[0].get("__metadata__") or {}).get("format", "pt")
    join_files(folder / MTP_FILE, list(map(journal.path, journal.read(_MTP))), convention)


def stored_name(source: Source, name: str) -> str:
    """What the output calls a tensor of the language model."""
    outer = source.checkpoint.wrapper if source.components.wrapper else None
    return wrapped_name(outer["model_type"], name) if outer else name


def head_copy(job: Job) -> dict[str, str]:
    """The embedding's path and the head's, if they are tied and mlx-vlm wants both."""
    wrapper, paths = job.source.components.wrapper, job.source.layout.shapes
    if not (wrapper and wrapper.has_head) or any(path.endswith(_HEAD) for path in paths):
        return {}
    return {p: p.removesuffix(_EMBEDDING) + _HEAD for p in paths if p.endswith(_EMBEDDING)}
