"""How long-running work reports on itself."""

from collections.abc import Callable

# Called with the name of a stage, the steps that are done, and the steps in all.
Progress = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
