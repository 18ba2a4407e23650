"""Results go to standard output. Progress, warnings and errors go to standard error."""

import contextlib
import dataclasses
import json
import sys
import time
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import rich.progress
import transformers
from huggingface_hub import utils as hub_utils
from rich.console import Console

from ..progress import Progress, silent
from ..text.controls import escape_controls

_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_EVERY_SECONDS = 15


def note(text: str, style: str | None = None) -> None:
    _stderr.print(escape_controls(text), style=style)


def stream(text: str) -> None:
    """A file or a pipe gets the text exactly. A terminal would obey its control codes."""
    print(escape_controls(text) if sys.stdout.isatty() else text, end="", flush=True)


def print_json(result: Any) -> None:
    fields = result if isinstance(result, dict) else dataclasses.asdict(result)
    print(json.dumps({key: value for key, value in fields.items() if value is not None}))


def print_rows(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for label, value in rows.items():
        stream(f"{label:<{width}}  {value}".replace("\n", "\n" + " " * (width + 2)) + "\n")


@contextlib.contextmanager
def tidy() -> Iterator[None]:
    """One line for each warning, and no chatter from the libraries."""
    transformers.logging.set_verbosity_error()
    if not _stderr.is_terminal:
        hub_utils.disable_progress_bars()
    if hasattr(sys.stdout, "reconfigure"):  # a model may write what the terminal cannot encode
        sys.stdout.reconfigure(errors="replace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}", "yellow")
        yield


def _logged_progress() -> Progress:
    """For a log file: a line when a stage starts, and then a few each minute."""
    current, began, shown = "", 0.0, 0.0

    def report(stage: str, done: int, total: int) -> None:
        nonlocal current, began, shown
        now = time.monotonic()
        if stage != current:
            current, began, shown = stage, now, now
            note(stage)
        elif done and now - shown >= _LOG_EVERY_SECONDS:
            shown, left = now, timedelta(seconds=round((now - began) * (total - done) / done))
            note(f"{stage}: {done / total:.0%}, {left} left")

    return report


@contextlib.contextmanager
def progress(shown: bool = True) -> Iterator[Progress]:
    if not shown or not _stderr.is_terminal:
        yield _logged_progress() if shown else silent
        return
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=_stderr,
        redirect_stdout=False,
        speed_estimate_period=600,  # one step of a large model can take minutes
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def report(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            bars.start()  # not before, or it would draw over a download's own bars
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total)

    try:
        yield report
    finally:
        bars.stop()
