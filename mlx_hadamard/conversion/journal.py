"""The finished steps of a conversion, kept on disk so that the same command can go on.

Each entry is one safetensors file, written under another name and then renamed. So whenever the
process dies, an entry is whole or absent. One that was cut off since, by a power cut or a copy,
counts as absent.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from safetensors import SafetensorError, safe_open

from ..checkpoint.building import Weights
from ..checkpoint.headers import read_header
from ..ranks import Ranks
from .notes import Notes

_PACKAGE = Path(__file__).parents[1]
_CODE = (".py", ".c", ".h", ".cu", ".metal")


def fingerprint(settings: object, files: list[Path]) -> str:
    """Changes with the settings, with any of the files, and with this package's own code."""
    digest = hashlib.sha256(repr((settings, mx.default_device())).encode())
    for path in sorted(filter(Path.is_file, files)):
        status = path.stat()
        digest.update(repr((str(path.resolve()), status.st_size, status.st_mtime_ns)).encode())
    for path in sorted(path for path in _PACKAGE.rglob("*") if path.suffix in _CODE):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, framework="numpy") as file:
            return "metadata" in (file.metadata() or {})
    except SafetensorError:
        return False


class Journal:
    """Only rank 0 has a folder. On the others, saving does nothing."""

    def __init__(self, folder: Path | None, job: str, ranks: Ranks) -> None:
        self._folder, self._ranks = folder, ranks
        if folder is not None and not (folder / job).exists():
            shutil.rmtree(folder, ignore_errors=True)  # another job's
            folder.mkdir()
            (folder / job).touch()
        entries = folder.glob("[!.]*.safetensors") if folder else ()
        self.damaged = {path.stem for path in entries if not _is_whole(path)}
        for name in self.damaged:
            self.forget(name)

    def path(self, name: str) -> Path:
        assert self._folder is not None
        return self._folder / f"{name}.safetensors"

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._folder.iterdir()) if self._folder else 0

    def save(self, name: str, metadata: Any, tensors: Weights | None = None) -> None:
        self.write(name, metadata, tensors, lasting=True)

    def write(self, name: str, metadata: Any, tensors: Weights | None, *, lasting: bool) -> None:
        """What no later run will read need not be `lasting`, and may never reach the disk."""
        if self._folder is None:
            return
        unfinished, ordered = self._folder / "unfinished", dict(sorted((tensors or {}).items()))
        with unfinished.open("wb") as file:
            try:
                mx.save_safetensors(file, ordered, {"metadata": json.dumps(metadata)})
            except RuntimeError as error:
                raise OSError(f"Could not write {unfinished}. Is the disk full? {error}") from None
            file.flush()
            if lasting:
                os.fsync(file.fileno())
        unfinished.replace(self.path(name))

    def forget(self, name: str) -> None:
        if self._folder is not None:
            self.path(name).unlink(missing_ok=True)

    def read(self, name: str) -> Any:
        """What this rank saved under `name`, or None."""
        if self._folder is None or not self.path(name).exists():
            return None
        return json.loads(read_header(self.path(name))[0]["__metadata__"]["metadata"])

    def tensors(self, name: str) -> Weights:
        tensors = dict(mx.load(str(self.path(name))))  # type: ignore[arg-type]
        mx.eval(tensors)  # before the file can be replaced
        return tensors

    def broadcast(self, name: str) -> Any:
        """What rank 0 saved under `name`, on every rank."""
        return self._ranks.from_first(self.read(name))

    def once(self, name: str, notes: Notes, compute: Callable[[Notes], Any]) -> Any:
        """The result of `compute` as JSON gives it back, from an earlier run if there was one."""
        entry = self.broadcast(name)
        if entry is None:
            own = Notes(silent=True)
            entry = self._ranks.from_first([compute(own), own.lines])
            self.save(name, entry)
        for line in entry[1]:
            notes.add(line)
        return entry[0]


class SharedJournal(Journal):
    """For what several outputs have in common. Each keeps a copy, so that any can go on alone."""

    def __init__(self, journals: list[Journal]) -> None:
        self._journals, self._folder, self._ranks = (
            journals,
            journals[0]._folder,
            journals[0]._ranks,
        )

    def path(self, name: str) -> Path:
        paths = [journal.path(name) for journal in self._journals]
        return next(filter(Path.exists, paths), paths[0])

    def save(self, name: str, metadata: Any, tensors: Weights | None = None) -> None:
        for journal in self._journals:
            journal.save(name, metadata, tensors)

    def forget(self, name: str) -> None:
        for journal in self._journals:
            journal.forget(name)
