"""The CPU back end's operations on logits."""

import ctypes

import mlx.core as mx

from ..drawing import Drawing
from . import structs
from .buffers import Pins, output
from .library import native


def cross_entropy(logits: mx.array, targets: mx.array) -> mx.array | None:
    if not logits.size or targets.shape != logits.shape[:1]:
        return None
    pin = Pins()
    y, out = output(targets.shape)
    native().mh_cross_entropy(pin(logits), pin(targets, mx.int32), out, *logits.shape)
    return y


def divergence(original: mx.array, other: mx.array) -> tuple[mx.array, mx.array] | None:
    if not original.size or original.shape != other.shape:
        return None
    pin, rows = Pins(), original.shape[:1]
    (kl, kl_out), (agree, agree_out) = output(rows), output(rows, mx.bool_)
    native().mh_divergence(pin(original), pin(other), kl_out, agree_out, *original.shape)
    return kl, agree


def sample(logits: mx.array, uniform: mx.array) -> mx.array | None:
    if not logits.size or uniform.shape != logits.shape[:1]:
        return None
    pin = Pins()
    y, out = output(uniform.shape, mx.int32)
    native().mh_sample(pin(logits), pin(uniform), out, *logits.shape)
    return y


def draw(logits: mx.array, how: Drawing, seed: int) -> tuple[mx.array, mx.array] | None:
    if logits.ndim != 1 or not logits.size or (how.xtc_probability and how.temperature):
        return None
    pin, (token, token_out), (top, top_out) = Pins(), output((1,), mx.uint32), output(())
    job = structs.DrawingJob(seed, min(how.top_k, logits.size), *how[:3])
    native().mh_draw(pin(logits), logits.size, ctypes.byref(job), token_out, top_out)
    return token, top
