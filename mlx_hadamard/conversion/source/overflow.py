"""Refuses float16 for a model whose activations do not fit in it.

A CPU computes in float32 here, and Gemma's stream saturates, so the logits would not show that.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from ...checkpoint.loading import Checkpoint
from ...checkpoint.streaming import Streamed
from ...errors import InputError
from ...model_file.transform import rotate
from ...models.hooks import Hook
from ...models.layers import ROTATABLE, rotation_of
from ..job import Job

_LARGEST = mx.finfo(mx.float16).max


def overflow(where: str) -> InputError:
    return InputError(f"The activations of {where} overflow float16. Use --dtype bfloat16.")


def _checked(path: str, module: nn.Module, call: Hook, *args: Any, **kwargs: Any) -> Any:
    result = call(*args, **kwargs)
    values = [result]
    if isinstance(module, ROTATABLE):
        rotation, x = rotation_of(module), args[0].astype(mx.float32)
        values += [x, rotate(x, rotation.multiplier, rotation.block)] if rotation else [x]
    arrays = (x for _, x in tree_flatten(values) if isinstance(x, mx.array) and x.size)
    if not all(mx.maximum(x.max(), -x.min()).astype(mx.float32) < _LARGEST for x in arrays):
        raise overflow(path)
    return result


def streamed(job: Job, checkpoint: Checkpoint) -> Streamed:
    """If the output is in float16, it checks what each linear and each decoder layer gives."""
    watch = _checked if job.dtype == mx.float16 else None
    return Streamed(checkpoint, job.source.layout.decoder_layers, watch)


def check_source(job: Job, window: np.ndarray) -> None:
    """Before the long work. The largest activations come with the first tokens of any text."""
    if job.dtype == mx.float16:
        streamed(job, job.source.checkpoint)(mx.array(window[None]))
