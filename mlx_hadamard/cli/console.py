"""Results go to standard output. Progress, warnings and errors go to standard error."""

import contextlib
import dataclasses
import json
import sys
import time
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TextIO

import rich.progress
import transformers
from huggingface_hub import utils as hub_utils
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..progress import Countdown, Progress, silent
from ..text.controls import escape_controls

_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_json_output: ContextVar[TextIO] = ContextVar("json_output")
_LOG_EVERY_SECONDS = 15


def note(text: str, style: str | None = None) -> None:
    _stderr.print(escape_controls(text), style=style)


def stream(text: str) -> None:
    """A file or a pipe gets the text exactly. A terminal would obey its control codes."""
    print(escape_controls(text) if sys.stdout.isatty() else text, end="", flush=True)


def _stated(result: Any) -> dict[str, Any]:
    fields = result if isinstance(result, dict) else dataclasses.asdict(result)
    return {key: value for key, value in fields.items() if value is not None}


@contextlib.contextmanager
def only_json() -> Iterator[None]:
    """Standard output is kept for `print_json`. What a library prints goes to standard error."""
    token = _json_output.set(sys.stdout)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _json_output.reset(token)


def print_json(result: Any) -> None:
    """JSON has no NaN and no infinity, so they are null."""
    stated = list(map(_stated, result)) if isinstance(result, list) else _stated(result)
    finite = json.loads(json.dumps(stated), parse_constant=lambda _: None)
    print(json.dumps(finite), file=_json_output.get(sys.stdout))


def print_table(rows: list[dict[str, str]]) -> None:
    """The first row's keys are the headings. No cell is cut or folded, whatever the width."""
    table = Table(box=None, pad_edge=False)
    for heading in rows[0]:
        table.add_column(heading, justify="right" if table.columns else "left")
    for row in rows:
        table.add_row(*(Text(escape_controls(row.get(heading, ""))) for heading in rows[0]))
    Console(width=1 << 16).print(table)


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


def amount(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size < 1e9 else f"{size / 1e9:,.2f} GB"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _logged_progress() -> Progress:
    """For a log file: a line when a stage starts, and then a few each minute."""
    current, latest, began, shown = "", 0, 0.0, 0.0

    def report(stage: str, done: int, total: int, left: float | None) -> None:
        nonlocal current, latest, began, shown
        now = time.monotonic()
        whole = "" if left is None else f"about {duration(left)} left of the whole job"
        if stage != current or done < latest:
            current, began, shown = stage, now, now
            note(f"{stage}: {whole}" if whole else stage)
        elif done and now - shown >= _LOG_EVERY_SECONDS:
            shown, own = now, f"{duration((now - began) * (total - done) / done)} left"
            note(f"{stage}: {done / total:.0%}, {whole or own}")
        latest = done

    return Countdown(report)


class _TimeColumn(rich.progress.TimeRemainingColumn):
    """The whole job has its own estimate, which knows of the stages to come."""

    def render(self, task: rich.progress.Task) -> Text:
        if "left" not in task.fields:
            return super().render(task)
        return Text(f"{duration(task.fields['left'])} left", style="progress.remaining")


@contextlib.contextmanager
def progress(shown: bool = True) -> Iterator[Progress]:
    if not shown or not _stderr.is_terminal:
        yield _logged_progress() if shown else silent
        return
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}"),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        _TimeColumn(elapsed_when_finished=True),
        console=_stderr,
        redirect_stdout=False,
        speed_estimate_period=600,  # one step of a large model can take minutes
    )
    tasks: dict[str, rich.progress.Task] = {}

    def bar(name: str) -> rich.progress.Task:
        if name not in tasks:
            bars.start()  # not before, or it would draw over a download's own bars
            bars.add_task(name)
            tasks[name] = bars.tasks[-1]
        return tasks[name]

    def report(stage: str, done: int, total: int, left: float | None) -> None:
        if left is not None:
            spent = (whole := bar("Whole job")).elapsed or 0.0
            bars.update(whole.id, completed=spent, total=spent + left, left=left)
        if done < bar(stage).completed:  # the stage runs again, for another output
            bars.reset(bar(stage).id)
        bars.update(bar(stage).id, completed=done, total=total)

    try:
        yield Countdown(report)
    finally:
        bars.stop()
