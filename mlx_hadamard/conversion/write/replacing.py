"""What survives when a new model replaces an old one: everything that is not the old model."""

import filecmp
import itertools
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ...checkpoint.files import PROCESSOR_FILES, TEMPLATE_FOLDER
from .card import CARD, is_unedited

# Left beside a newer model, any of these could be read in place of its own.
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer.model.v[0-9]", "tokenizer_config.json"),
    *("tekken.json", "tiktoken.model", "spiece.model", "sentencepiece.bpe.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.json", "chat_template.jinja", f"{TEMPLATE_FOLDER}/*.jinja"),
    "generation_config.json",
    *PROCESSOR_FILES,
)
_MODEL_FILES = re.compile(
    r"(model(-\d+-of-\d+)?|mtp)\.safetensors(\.index\.json)?|hadamard_model\.py|config\.json"
)


def _is_outdated(name: Path, old: Path, new: Path) -> bool:
    path = old / name
    if not path.is_file():
        return False
    if _MODEL_FILES.fullmatch(str(name)) or (str(name) == CARD and is_unedited(path)):
        return True
    if any(fnmatchcase(str(name), pattern) for pattern in TOKENIZER_FILES):
        return True
    return (new / name).is_file() and filecmp.cmp(path, new / name, shallow=False)


def _entries(folder: Path) -> Iterator[Path]:
    """What is kept or dropped as a whole. The folder of templates may also hold a user's files."""
    for path in sorted(folder.iterdir()):
        opened = path.name == TEMPLATE_FOLDER and path.is_dir() and not path.is_symlink()
        yield from sorted(path.iterdir()) if opened else [path]


def carry_over(old: Path, new: Path) -> list[str]:
    """Move the user's own files from `old` to `new`. Returns the names that had to change.

    A file gets `.old` added if the new model has one of its name, or would load it as its own.
    """

    def is_free(name: Path) -> bool:
        loaded = name.match("model*.safetensors") or str(name) == TEMPLATE_FOLDER
        return not (loaded or os.path.lexists(new / name))

    renamed = []
    for name in [path.relative_to(old) for path in _entries(old)]:
        if _is_outdated(name, old, new):
            continue
        names = (Path(f"{name}{'.old' * count}") for count in itertools.count())
        place = next(filter(is_free, names))
        (new / place).parent.mkdir(exist_ok=True)
        (old / name).rename(new / place)
        if place != name:
            renamed.append(str(place))
    return renamed
