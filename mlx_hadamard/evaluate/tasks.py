"""Accuracy on the tasks of EleutherAI's lm-eval, which is an optional extra."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from .. import kernels
from ..checkpoint.loading import Checkpoint
from ..errors import InputError
from ..progress import Progress
from .scoring import RECYCLED_BYTES


@dataclass(frozen=True)
class Metric:
    task: str
    metric: str
    filter: str  # lm-eval's name for how an answer is taken from the text
    value: float
    stderr: float | None
    examples: int | None  # None for a group of tasks


def _metrics(found: dict[str, Any]) -> list[Metric]:
    metrics = []
    for task, values in found["results"].items():
        examples = found["n-samples"].get(task, {}).get("effective")
        for key, value in values.items():
            name, _, kind = key.partition(",")
            if kind and not name.endswith("_stderr") and isinstance(value, Real):
                stderr = values.get(f"{name}_stderr,{kind}")
                known = float(stderr) if isinstance(stderr, Real) else None
                metrics.append(Metric(task, name, kind, float(value), known, examples))
    return metrics


def evaluate(
    checkpoint: Checkpoint,
    names: list[str],
    *,
    shots: int | None,
    limit: int | None,
    chat: bool,
    progress: Progress,
) -> list[Metric]:
    """Each of `names` is a task, group or tag of lm-eval, or the path of a task's YAML file."""
    if (limit is not None and limit < 1) or (shots or 0) < 0:
        raise InputError("--limit must be at least 1, and --num-shots at least 0.")
    try:
        from lm_eval import simple_evaluate

        from .harness import HarnessModel, Tasks
    except ModuleNotFoundError as error:
        raise InputError(
            f"Tasks need lm-eval ({error}). "
            'In a clone of this package, run `pip install ".[tasks]"`.'
        ) from None
    if chat and not checkpoint.tokenizer().has_chat_template:
        raise InputError("This model has no chat template. Leave out --apply-chat-template.")
    manager = Tasks(names)
    with kernels.recycling_buffers(RECYCLED_BYTES):
        found = simple_evaluate(
            HarnessModel(checkpoint, progress),
            tasks=names,
            task_manager=manager,
            num_fewshot=shots,
            limit=limit,
            apply_chat_template=chat,
            fewshot_as_multiturn=chat,
            log_samples=False,
            torch_random_seed=None,
        )
    return _metrics(found)
