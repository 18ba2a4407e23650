"""Lowers a program's decoding step for the default device.

Decoding is bound by the cost of calls, not by arithmetic. So CUDA runs all layers in one launch,
the CPU in one C call, and Metal each in two compiled graphs. A step may have a few tokens of each
sequence, as drafts need.
"""

import itertools
from collections.abc import Sequence

import mlx.core as mx

from .. import kernels
from ..cache import recurrent
from ..kernels.cpu import backend as cpu_kernels
from ..kernels.gpu import backend as gpu_kernels
from ..kernels.gpu import jit
from ..program import interpreter, ops
from ..program.interpreter import LayerCall, RunLayers
from . import graphs
from .cpu import step as cpu
from .cuda import step as cuda


def _lowering() -> RunLayers | None:
    """None inside a transformation, and where the kernels are off."""
    if (backend := kernels.backend()) is gpu_kernels:
        return cuda.run_layers if jit.is_cuda() else graphs.run_layers
    return cpu.run_layers if backend is cpu_kernels else None


def takes_pools() -> bool:
    return _lowering() is cuda.run_layers


def _lowers(call: LayerCall) -> bool:
    layer, cache = call.layer, (call.kv_source or call).cache
    if cache is None or not layer.traceable:
        return False
    return isinstance(layer.mixer, ops.Attend) or not (
        recurrent.is_padded(cache, call.mask) or cache.empty()
    )


def run_layers(calls: Sequence[LayerCall], x: mx.array) -> mx.array:
    """As the interpreter's, which runs all that the lowering does not take."""
    if not x.size or (lowering := _lowering()) is None:
        return interpreter.run_layers(calls, x)
    if x.shape[1] > kernels.MOST_STEP_TOKENS:
        return (cuda.read_prompt if jit.is_cuda() else interpreter.run_layers)(calls, x)
    for lowers, run in itertools.groupby(calls, _lowers):
        x = (lowering if lowers else interpreter.run_layers)(list(run), x)
    return x
