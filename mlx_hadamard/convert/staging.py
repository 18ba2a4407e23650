"""The output folder appears whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import InputError


def check_output(output: Path, overwrite: bool, keep: Iterable[Path]) -> None:
    """Refuse an output that would destroy anything but an earlier model. `keep` must survive."""
    target = output.resolve()
    for path in keep:
        if path.resolve().is_relative_to(target):
            raise InputError(f"The output {output} is or holds {path}. Choose another folder.")
    if not os.path.lexists(output):
        return
    if not overwrite:
        raise InputError(f"{output} exists already. Choose another folder, or pass --overwrite.")
    is_model = (output / "config.json").is_file() and any(output.glob("*.safetensors"))
    if not is_model and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} is not a model's folder, so it is not overwritten.")


@contextlib.contextmanager
def staged(output: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder beside `output`, which takes its place if the block finishes."""
    output = output.resolve()
    folder = output.with_name(f".{output.name}.partial-{secrets.token_hex(4)}")
    folder.mkdir(parents=True)
    try:
        yield folder
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    try:
        check_output(output, overwrite, ())
    except InputError as error:  # something else wrote there meanwhile
        raise InputError(f"{error} The new model is in {folder}.") from None
    previous = folder.with_name(f"{folder.name}-previous")
    if output.exists():
        output.rename(previous)
    folder.rename(output)
    shutil.rmtree(previous, ignore_errors=True)
