"""What survives when a new model replaces an old one: all but its weights and unedited files."""

import filecmp
import os
from collections.abc import Iterator
from pathlib import Path

from ...checkpoint.files import ADAPTER_CONFIG, TEMPLATE_FOLDER
from ...checkpoint.peft.settings import has_adapter
from ...errors import InputError
from . import inventory
from .inventory import CARD


def _entries(folder: Path) -> Iterator[str]:
    """What is kept or dropped as a whole. The folder of templates may also hold a user's files."""
    for path in sorted(folder.iterdir()):
        opened = path.name == TEMPLATE_FOLDER and path.is_dir() and not path.is_symlink()
        for each in sorted(path.iterdir()) if opened else [path]:
            yield each.relative_to(folder).as_posix()


def _would_be_merged(folder: Path) -> bool:
    try:
        return has_adapter(folder)
    except InputError:  # a config that cannot be read would stop the new model from loading
        return True


def carry_over(old: Path, new: Path) -> list[str]:
    """Move the user's own files from `old` to `new`. Returns the names that had to change.

    A file gets `.old` added if the new model has one of its name, or would load it as its own.
    """
    card = (old / CARD).read_bytes() if (old / CARD).is_file() else b""
    written = inventory.listed_digests(card)
    reserved = {TEMPLATE_FOLDER, ADAPTER_CONFIG} if _would_be_merged(old) else {TEMPLATE_FOLDER}

    def is_outdated(name: str) -> bool:
        if not (old / name).is_file():
            return False
        if inventory.names_weights(name) or (name == CARD and inventory.is_unedited(card)):
            return True
        if name in written and written[name] == inventory.digest(old / name):
            return True
        return (new / name).is_file() and filecmp.cmp(old / name, new / name, shallow=False)

    renamed = []
    for name in [name for name in _entries(old) if not is_outdated(name)]:
        place = name
        while (
            place in reserved
            or inventory.is_read_as_the_models(place)
            or os.path.lexists(new / place)
        ):
            place += ".old"
        (new / place).parent.mkdir(exist_ok=True)
        (old / name).rename(new / place)
        if place != name:
            renamed.append(place)
    return renamed
