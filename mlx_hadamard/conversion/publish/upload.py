"""Publishes a converted model on the hub, in place of an earlier one and of nothing else."""

import contextlib
import functools
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, RepoFile
from huggingface_hub import errors as hub_errors

from ...checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_hub_name
from ...errors import InputError, first_line, some
from ..write.inventory import (
    CARD,
    digest,
    is_read_as_the_models,
    is_unedited,
    listed_digests,
    names_weights,
)
from ..write.model_code import MODEL_FILE

_ANY_WEIGHTS = re.compile(r"[^/]*\.(safetensors|bin|gguf|pt|pth|ckpt|npz|onnx|h5|msgpack)")
_WRITE_TOKEN = "Run `hf auth login` with a token that may write there, or choose another name."


@dataclass(frozen=True)
class Destination:
    repo: str  # with its owner
    private: bool
    overwrite: bool


@contextlib.contextmanager
def _explaining(failure: str, cure: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise InputError(f"{failure} {cure} ({first_line(error)})") from None


class _Repository:
    """The files that are on the hub now. Only small ones are downloaded, into `scratch`."""

    def __init__(self, repo: str, scratch: str) -> None:
        self.repo, self._scratch = repo, scratch
        try:
            tree = list(huggingface_hub.list_repo_tree(repo, recursive=True))
        except hub_errors.RepositoryNotFoundError:
            tree = []
        self.files = {file.path: file for file in tree if isinstance(file, RepoFile)}

    @functools.cached_property
    def _card(self) -> bytes:
        return self.download(CARD).read_bytes() if CARD in self.files else b""

    @property
    def has_our_card(self) -> bool:
        return is_unedited(self._card)

    @property
    def listed(self) -> dict[str, str]:
        return listed_digests(self._card)

    def download(self, name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(self.repo, name, cache_dir=self._scratch))

    def digest(self, name: str) -> str:
        large = self.files[name].lfs
        return large.sha256 if large else digest(self.download(name))

    def is_as_written(self, name: str) -> bool:
        """Whether a conversion wrote this file, and nobody has changed it since."""
        if name == CARD:
            return self.has_our_card
        if self.has_our_card and not self.listed:  # from a release whose cards list no files
            return names_weights(name) or name in ("config.json", MODEL_FILE)
        return name in self.listed and self.listed[name] == self.digest(name)

    def in_the_way(self) -> list[str]:
        """The files of another model, and those of ours that someone has changed."""
        names = [name for name in self.files if name == CARD or is_read_as_the_models(name)]
        if not self.has_our_card:
            names += filter(_ANY_WEIGHTS.fullmatch, self.files.keys() - names)
        elif not self.listed:  # whether its tokenizer was edited is unknown, so `upload` keeps it
            names = list(filter(_ANY_WEIGHTS.fullmatch, names))
        return [name for name in names if not self.is_as_written(name)]


def _is_public(repo: str) -> bool:
    try:
        return not huggingface_hub.repo_info(repo).private
    except hub_errors.RepositoryNotFoundError:
        return False


def _check_contents(there: _Repository, to: Destination) -> None:
    if there.files.keys() >= {ADAPTER_CONFIG, ADAPTER_WEIGHTS}:
        raise InputError(
            f"{to.repo} holds a PEFT adapter, which loaders would apply to the new model. "
            "Choose another name."
        )
    if not to.overwrite and (names := there.in_the_way()):
        raise InputError(
            f"{to.repo} holds {some(names, 6)}, which no conversion wrote, or which changed since. "
            "Choose another name, or pass --overwrite."
        )
    if to.private and _is_public(to.repo):
        raise InputError(
            f"{to.repo} exists and is public, so --private cannot hold. Make it private in "
            "its settings on the hub, or choose another name."
        )


def _full_name(repo: str) -> str:
    """With its owner, who must be the user or an organization in which the user may write."""
    user = huggingface_hub.whoami()
    owner = repo.partition("/")[0] if "/" in repo else user["name"]
    if ((user.get("auth") or {}).get("accessToken") or {}).get("role") == "read":
        raise InputError(f"Cannot publish {repo}: the token may only read. {_WRITE_TOKEN}")
    writable = [org["name"] for org in user.get("orgs") or () if org.get("roleInOrg") != "read"]
    if owner.lower() not in map(str.lower, [user["name"], *writable]):
        raise InputError(
            f"Cannot publish {repo}: {user['name']} may not write in {owner}. {_WRITE_TOKEN}"
        )
    return f"{owner}/{repo.rpartition('/')[2]}"


def check_upload(repo: str, *, private: bool, overwrite: bool) -> Destination:
    """Refuse before the work an upload that would fail after it. This changes nothing there."""
    if not is_hub_name(repo):
        raise InputError(f"{repo!r} is not a hub name. Give one such as you/model-4bit.")
    with (
        _explaining(f"Cannot publish {repo}.", "Check the network, and run `hf auth login`."),
        tempfile.TemporaryDirectory() as scratch,
    ):
        to = Destination(_full_name(repo), private, overwrite)
        _check_contents(_Repository(to.repo, scratch), to)
    return to


def reserve(to: Destination) -> None:
    """Creates the repository. Only the hub can say what a fine-grained token allows."""
    with _explaining(f"Cannot publish {to.repo}.", _WRITE_TOKEN):
        # None leaves it to the owner, and an organization may make new repositories private.
        huggingface_hub.create_repo(to.repo, private=to.private or None, exist_ok=True)
        try:
            huggingface_hub.auth_check(to.repo, write=True)
        except hub_errors.HfHubHTTPError as error:
            if error.response.status_code != 404:  # another endpoint may lack this route
                raise


def _making_room(
    there: _Repository, folder: Path, names: list[str], overwrite: bool
) -> Iterator[CommitOperationAdd | CommitOperationDelete]:
    """Removes what is left of the older model. Without `overwrite`, no other bytes are lost."""
    taken = {*there.files, *names}
    for name in there.files:
        if name not in names and not is_read_as_the_models(name):
            continue
        is_replaceable = overwrite or there.is_as_written(name)
        if not is_replaceable and not (
            name in names and there.digest(name) == digest(folder / name)
        ):
            spare = name
            while spare in taken:
                spare += ".old"
            yield CommitOperationAdd(spare, there.download(name).read_bytes())
        if name not in names:
            yield CommitOperationDelete(name)


def upload(folder: Path, names: list[str], to: Destination) -> None:
    """Only the files in `names` go up: the folder may also hold the user's own."""
    failure = f"The model is whole in {folder}, but its upload failed."
    with (
        _explaining(failure, "The same command tries again, and solves nothing anew."),
        tempfile.TemporaryDirectory() as scratch,
    ):
        there = _Repository(to.repo, scratch)
        _check_contents(there, to)  # again, since a conversion can take hours
        operations = list(_making_room(there, folder, names, to.overwrite))
        operations += [CommitOperationAdd(name, folder / name) for name in names]
        huggingface_hub.create_commit(
            to.repo, operations, commit_message="Convert with mlx-hadamard"
        )
