"""Publishes a converted model on the hub."""

import glob
import shlex
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

from ...checkpoint.files import MTP_FILE
from ...errors import InputError, first_line
from .replacing import TOKENIZER_FILES


def check_upload(repo: str) -> str:
    """Refuse before the work an upload that would fail after it. Returns the name in full."""
    try:
        validate_repo_id(repo)
        user = huggingface_hub.whoami()
    except hub_errors.HFValidationError:
        raise InputError(f"{repo!r} is not a hub name. Give one such as you/model-4bit.") from None
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise InputError(
            f"Cannot publish {repo}. Check the network, and run `hf auth login`. "
            f"({first_line(error)})"
        ) from None
    return repo if "/" in repo else f"{user['name']}/{repo}"


def upload(folder: Path, names: list[str], repo: str) -> None:
    """Only the files in `names` go up: the folder may also hold the user's own."""
    try:
        repo = huggingface_hub.create_repo(repo, exist_ok=True).repo_id
        huggingface_hub.upload_folder(
            repo_id=repo,
            folder_path=folder,
            allow_patterns=list(map(glob.escape, names)),
            commit_message="Convert with mlx-hadamard",
            # mlx-lm would read an older model's shards and tokenizer too.
            delete_patterns=["model*.safetensors", MTP_FILE, *TOKENIZER_FILES],
        )
    except Exception as error:
        raise InputError(
            f"The model is whole in {folder}, but its upload failed ({first_line(error)}). "
            f"Try `hf upload {shlex.quote(repo)} {shlex.quote(str(folder))}`."
        ) from None
