"""A copy of a model on the hub that has the headers of its weight files, and none of their data.

The files are sparse: they have their full size, take no room, and read as zeros. So whatever
works from shapes opens the copy as it would the model.
"""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from ..errors import InputError, first_line
from .files import WEIGHT_FILES, download, explaining_hub_errors, locate
from .loading import PathLike


def _write_hollow(name: str, revision: str | None, path: Path) -> None:
    found = huggingface_hub.parse_safetensors_file_metadata(name, path.name, revision=revision)
    header = {
        key: {"dtype": x.dtype, "shape": x.shape, "data_offsets": x.data_offsets}
        for key, x in found.tensors.items()
    }
    text = json.dumps(header | {"__metadata__": found.metadata or {}}).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(
            file.tell() + max((x.data_offsets[1] for x in found.tensors.values()), default=0)
        )


def _fill(name: str, revision: str | None, with_code: bool, folder: Path) -> int:
    download(name, revision, with_code, weights=False, local_dir=folder)
    size = 0
    try:
        with explaining_hub_errors(name, revision):
            for file in huggingface_hub.list_repo_tree(name, revision=revision):
                if isinstance(file, huggingface_hub.RepoFile) and fnmatchcase(
                    file.path, WEIGHT_FILES
                ):
                    _write_hollow(name, revision, folder / Path(file.path).name)
                    size += file.size
    except hub_errors.SafetensorsParsingError as error:
        raise InputError(f"{name} has a damaged weight file: {first_line(error)}") from None
    return size


def _cached(name: str, revision: str | None, with_code: bool) -> Path | None:
    try:
        folder = download(name, revision, with_code, local_files_only=True)
    except InputError:
        return None
    return folder if any(folder.glob(WEIGHT_FILES)) else None


@contextlib.contextmanager
def shapes_only(
    model: PathLike, revision: str | None, with_code: bool
) -> Iterator[tuple[Path, int]]:
    """A folder with the model's shapes, and the bytes of weights that are not downloaded yet."""
    if Path(model).expanduser().exists():
        yield locate(model), 0
    elif folder := _cached(str(model), revision, with_code):
        yield folder, 0
    else:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch), _fill(str(model), revision, with_code, Path(scratch))
