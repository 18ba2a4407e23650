"""What survives when a new model replaces an old one: everything that is not the old model."""

import filecmp
import itertools
import os
import re
from pathlib import Path

from .card import CARD, is_unedited

_MODEL_FILES = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|hadamard_model\.py"
    r"|(config|generation_config|tokenizer_config|special_tokens_map|added_tokens|tekken)\.json"
    r"|tokenizer\.(json|model)|(tiktoken|spiece)\.model|vocab\.(json|txt)|merges\.txt"
    r"|chat_template\.(json|jinja)"
)


def _is_outdated(path: Path, new: Path) -> bool:
    if not path.is_file():
        return False
    if _MODEL_FILES.fullmatch(path.name) or (path.name == CARD and is_unedited(path)):
        return True
    return new.is_file() and filecmp.cmp(path, new, shallow=False)


def carry_over(old: Path, new: Path) -> list[str]:
    """Move the user's own files from `old` to `new`. Returns the names that had to change.

    A file gets `.old` added if the new model has one of its name, or would load it as weights.
    """
    renamed = []
    for path in sorted(old.iterdir()):
        if _is_outdated(path, new / path.name):
            continue
        names = (new / (path.name + ".old" * count) for count in itertools.count())
        place = next(p for p in names if not (os.path.lexists(p) or p.match("model*.safetensors")))
        path.rename(place)
        if place.name != path.name:
            renamed.append(place.name)
    return renamed
