"""The `doctor` command."""

import platform
from argparse import Namespace
from dataclasses import asdict

import mlx.core as mx
import mlx_lm
from rich.console import Console
from rich.table import Column, Table

from ..doctor import installation
from ..doctor.decoding import time_decoding
from ..doctor.diagnosis import Check, check_kernels
from ..kernels.selfcheck import Timing, timings
from ..version import __version__
from . import console


def _print_times(titles: tuple[str, str], rows: list[tuple[Check | Timing, str]]) -> None:
    if not rows:
        return
    numbers = (Column(title, justify="right") for title in ("Time", "Reference", "Speed-up"))
    table = Table(*titles, *numbers, box=None, pad_edge=False)
    for timed, verdict in rows:
        ours, plain = timed.microseconds, timed.reference_microseconds
        timing = (f"{ours:,.0f} µs", f"{plain:,.0f} µs", f"{plain / ours:.1f}×") if ours else ()
        table.add_row(timed.kernel, verdict, *timing)
    print()
    Console(highlight=False).print(table)


def doctor(args: Namespace) -> int:
    """Exits with 1 if there is something to mend."""
    metadata = {
        "mlx-hadamard": __version__,
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "mlx-lm": mlx_lm.__version__,
        "python": platform.python_version(),
        "device": installation.device_name(),
        "backend": installation.backend_name(),
    }
    checks = list(check_kernels())
    problems = installation.problems() + [
        f"The {check.kernel} kernel is off or wrong: {check.problem}. Please report this output. "
        "MLX_HADAMARD_KERNELS=reference runs without any kernel."
        for check in checks
        if check.problem
    ]
    speed = time_decoding() if args.speed else None
    if args.json:
        found = {"kernels": list(map(asdict, checks)), "problems": problems}
        raced = [timing._asdict() | {"kept": timing.kept} for timing in timings]
        speeds = {"decoding": asdict(speed), "step_kernels": raced} if speed else {}
        console.print_json(metadata | found | speeds)
    else:
        if speed:
            metadata["decoding"] = (
                f"{speed.tokens_per_second:,.1f} tokens/s, and "
                f"{speed.stock_tokens_per_second:,.1f} in stock mlx-lm, on {speed.model}"
            )
        console.print_rows(metadata)
        _print_times(("Kernel", "Check"), [(x, "FAILED" if x.problem else "ok") for x in checks])
        if speed:
            _print_times(("In a step", "Runs"), [(x, "yes" if x.kept else "no") for x in timings])
        print("", *problems or ["Nothing to mend."], sep="\n")
    return 1 if problems else 0
