"""Finds a model's folder, here or on the hub, and opens its weight files."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import mlx.core as mx
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open

from ..errors import InputError, first_line
from .config import as_utf8, read_json
from .limits import MAX_HEADER_BYTES

INDEX = "model.safetensors.index.json"
# Everything that travels with the weights.
_SIDE_FILES = (
    *("tokenizer*", "*.tiktoken", "tiktoken.model", "spiece.model", "vocab.*", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "generation_config.json"),
    *("LICEN[CS]E*", "NOTICE*", "USE_POLICY*"),
)
_DOWNLOADED = ("*.json", "model*.safetensors", "README.md", *_SIDE_FILES)
_GIVE_SAFETENSORS = (
    "Give a model saved as safetensors; transformers' save_pretrained writes one. "
    "Pickles (.bin, .pt) and GGUF are never opened."
)


def _download(name: str, revision: str | None, with_code: bool) -> Path:
    patterns = [*_DOWNLOADED, *(["*.py"] if with_code else [])]
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
        )
    except hub_errors.HFValidationError:
        raise InputError(f"There is no folder {name}, and it is not a hub name.") from None
    except hub_errors.GatedRepoError:
        raise InputError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login`."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {revision}.") from None
    except hub_errors.RepositoryNotFoundError:
        raise InputError(
            f"{name} is neither a folder nor a model on the hub. Check the spelling, "
            "or run `hf auth login` if it is private."
        ) from None
    except (hub_errors.LocalEntryNotFoundError, hub_errors.HfHubHTTPError) as error:
        cause = first_line(error.__cause__ or error)
        raise InputError(
            f"{name} is not a folder, is not cached, and could not be downloaded. "
            f"Check the spelling and the network. ({cause})"
        ) from None
    return Path(folder)


def locate(
    model: str | os.PathLike[str], revision: str | None = None, with_code: bool = False
) -> Path:
    """The folder of `model`, which is a path or a hub name."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{path} is a file. Give the model's folder, with its config.json.")
    return _download(os.fspath(model), revision, with_code)


def display_name(model: str | os.PathLike[str]) -> str:
    """A hub name, or a folder's own name: the rest of a local path is private."""
    path = Path(model).expanduser()
    return path.resolve().name if path.exists() else os.fspath(model)


def side_files(folder: Path) -> list[Path]:
    return sorted(
        {path for pattern in _SIDE_FILES for path in folder.glob(pattern) if path.is_file()}
    )


@contextlib.contextmanager
def readable_by_transformers(folder: Path) -> Iterator[Path]:
    """`folder`, or if it has files that are not plain UTF-8, a copy without the weights."""
    files = [folder / "config.json", *side_files(folder), *folder.glob("*.py")]
    if all(as_utf8(path) == path.read_bytes() for path in files):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in files:
            Path(scratch, path.name).write_bytes(as_utf8(path))
        yield Path(scratch)


def weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).is_file():
        files = sorted(folder.glob("model*.safetensors"))
        if not files:
            raise InputError(f"{folder} has no model*.safetensors. {_GIVE_SAFETENSORS}")
        return files
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InputError(f"{folder / INDEX} has no weight_map.")
    for name in shards.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise InputError(f"{folder / INDEX} names {name!r}, which is outside the folder.")
    return [folder / name for name in sorted(set(shards.values()))]


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_files(folder))


def _check(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"The shard {path} is missing. Download the model again.")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    if int.from_bytes(start[:8], "little") > MAX_HEADER_BYTES:
        raise InputError(
            f"{path} is damaged, or its header is above the limit of {MAX_HEADER_BYTES >> 20} MiB."
        )
    try:
        with safe_open(path, framework="numpy"):
            pass
    except SafetensorError as error:
        raise InputError(f"{path} is cut off or damaged. Download it again. ({error})") from None


def read_weights(folder: Path) -> dict[str, mx.array]:
    """Every tensor, lazily: none is read until it is used."""
    weights: dict[str, mx.array] = {}
    for path in weight_files(folder):
        _check(path)
        weights.update(mx.load(str(path), format="safetensors"))  # type: ignore[arg-type]
    return weights
