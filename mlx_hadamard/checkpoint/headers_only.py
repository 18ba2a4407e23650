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
from .config import read_json
from .files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    DOWNLOADED_WEIGHTS,
    TEMPLATE_FOLDER,
    download,
    explaining_hub_errors,
    folder_files,
    locate,
)
from .loading import PathLike
from .peft.finding import Adapter, find_adapter, named_base


def _is_weights(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in DOWNLOADED_WEIGHTS)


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
                if isinstance(file, huggingface_hub.RepoFile) and _is_weights(file.path):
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
    return folder if any(map(_is_weights, folder_files(folder))) else None


def _shapes(
    model: PathLike, revision: str | None, with_code: bool, scratch: Path
) -> tuple[Path, int]:
    if Path(model).expanduser().exists():
        return locate(model), 0
    if folder := _cached(str(model), revision, with_code):
        return folder, 0
    scratch.mkdir()
    return scratch, _fill(str(model), revision, with_code, scratch)


def _link_adapter(adapter: Adapter, base: Path, folder: Path) -> None:
    """Makes `folder` the adapter alone, with `base` as the base that it names."""
    (folder / TEMPLATE_FOLDER).mkdir(parents=True)
    for name, path in folder_files(adapter.folder).items():
        if name == ADAPTER_WEIGHTS or not (_is_weights(name) or name == ADAPTER_CONFIG):
            (folder / name).symlink_to(path.absolute())
    stated = read_json(adapter.folder / ADAPTER_CONFIG) | {"base_model_name_or_path": str(base)}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(stated), encoding="utf-8")


@contextlib.contextmanager
def shapes_only(
    model: PathLike, revision: str | None, with_code: bool
) -> Iterator[tuple[Path, int]]:
    """A folder with the model's shapes, and the bytes of weights that are not downloaded yet."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, size = _shapes(model, revision, with_code, Path(scratch, "model"))
        if (adapter := find_adapter(folder)) and (name := named_base(adapter, model)):
            base, more = _shapes(name, adapter.settings.revision, with_code, Path(scratch, "base"))
            folder, size = Path(scratch, "adapter"), size + more
            _link_adapter(adapter, base, folder)
        yield folder, size
