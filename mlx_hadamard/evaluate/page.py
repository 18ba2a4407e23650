"""A comparison as one HTML page that needs no script and no other file."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import jinja2

from ..errors import InputError
from ..version import __version__
from .comparison import Comparison

_TEMPLATE = Path(__file__).with_name("page.html")


def _axis_top(values: list[float]) -> float:
    """A round number at or above every value, whose quarters are round too."""
    quarter = max([*filter(math.isfinite, values), 1e-9]) / 4
    unit = 10.0 ** math.floor(math.log10(quarter))
    return 4 * unit * next(step for step in (1, 2, 2.5, 5, 10) if step * unit >= quarter * 0.999)


def render(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(_TEMPLATE.read_text(encoding="utf-8"))
    return template.render(vars(comparison), version=__version__, axis_top=_axis_top)


def write_page(output: str | os.PathLike[str], measure: Callable[[], Comparison]) -> Path:
    """The output is checked before `measure` does its work."""
    path = Path(output).expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"The report is a page, so name a .html file, not {path}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(render(measure()), encoding="utf-8", errors="replace")
    return path
