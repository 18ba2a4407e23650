"""Results as one HTML page that needs no script and no other file."""

import os
from pathlib import Path

import jinja2

from ..errors import InputError
from ..version import __version__
from .plot import axis_top, linear_axis, log_axis


def check_page(output: str | os.PathLike[str]) -> Path:
    """Refuse a wrong output before the work that fills it."""
    try:
        path = Path(output).expanduser()
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
            raise InputError(f"The report is a page, so name a .html file, not {path}.")
        path.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:  # the second is for an unknown user's home
        raise InputError(f"The page {output} cannot be written: {error}") from None
    return path


def write_page(path: Path, template: str, **values: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("pages")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    axes = {"axis_top": axis_top, "linear_axis": linear_axis, "log_axis": log_axis}
    page = environment.get_template(template).render(values | axes, version=__version__)
    path.write_text(page, encoding="utf-8", errors="replace")
