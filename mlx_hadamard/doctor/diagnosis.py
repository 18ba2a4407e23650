"""Checks and times each fast kernel against its reference, on this machine."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..errors import InputError
from ..kernels import mpsgraph, reference, selfcheck
from ..kernels.device import on_cpu
from ..kernels.dispatch import backend
from ..kernels.operands import (
    Activation,
    Heads,
    Matrix,
    Norm,
    Rotation,
    Scheme,
    TrellisScheme,
    affine_matrix,
)
from ..kernels.selfcheck import noise
from ..model_file.trellis import BAND, Run, TrellisLayout


@dataclass(frozen=True)
class Check:
    kernel: str
    problem: str | None
    microseconds: float | None
    reference_microseconds: float


def _cases() -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    """A label, an operation and its arguments. MLX's own CPU operations need smaller ones."""
    rows, width, dtype = (64, 1024, mx.float32) if on_cpu() else (2048, 4096, mx.float16)
    x, pairs = noise((rows, width), dtype), noise((rows, 2 * width), dtype)
    gain, shift = noise((width,), dtype, 1), noise((width,), dtype, 2)
    rotation = Rotation(mx.sign(noise((width,), seed=3)), 64)
    for label, before in {
        "transform": None,
        "RMSNorm + transform": Norm(gain, 1e-5),
        "LayerNorm + transform": Norm(gain, 1e-5, True, shift),
        "GELU + transform": Activation("gelu", False),
        "tanh GELU + transform": Activation("gelu_tanh", False),
    }.items():
        yield label, "transform", (x, before, rotation)
    yield "SwiGLU + transform", "transform", (pairs, Activation("silu", True), rotation)
    yield "GeGLU + transform", "transform", (pairs, Activation("gelu_tanh", True), rotation)

    matrix = affine_matrix(Scheme(4, 64), *mx.quantize(noise((width, width), dtype), 64, 4))
    yield "4-bit linear, one row", "linear", (x[:1], matrix, Norm(gain, 1e-5), rotation)

    layout = TrellisLayout(width, 32, (Run(width // BAND, 6, 13),), mixed=True, reordered=False)
    parts = {"cell_scales": noise((width // BAND, width // 32), dtype), "output_scales": gain}
    rings = noise((6 * width // BAND, width)).view(mx.uint32)
    coded = Matrix(rings, scheme=TrellisScheme.of(layout), parts=parts)
    yield "3-bit trellis, one row", "linear", (x[:1], coded, Norm(gain, 1e-5), rotation)

    frequencies = 10000.0 ** -(mx.arange(32) / 32)
    heads = Heads(width // 128, width // 256, 64, rope=nn.RoPE(64), frequencies=frequencies)
    yield "heads and RoPE", "split_heads", (x[None, :64], heads)
    q = noise((1, 8, 256, 64), dtype)
    yield "attention", "attention", (q, q[:, :2], q[:, 2:4], 0.125, "causal")
    sides = (selfcheck.noisy_tokens(q[:, :2, :20], 4, 64, seed) for seed in (1, 2))
    yield "attention, 4-bit cache", "packed_attention", (q[:, :, :1], *sides, 0.125)
    yield "cross-entropy", "cross_entropy", (pairs, mx.arange(rows))
    yield "solver", "sweep", (*selfcheck.exact_sweep(rows, 64, 64), Scheme(4, 64))
    yield "trellis search", "trellis_sweep", (*selfcheck.exact_trellis_sweep(2, 2), 5, 9)


def _microseconds(run: Callable[[], Any]) -> float:
    calls, times = 1 if on_cpu() else 10, []  # a GPU takes longer to wake than to run one kernel
    for _ in range(5):
        began = time.perf_counter()
        mx.eval([run() for _ in range(calls)])
        times.append((time.perf_counter() - began) / calls)
    return 1e6 * statistics.median(times)


def _results(value: Any) -> selfcheck.Results:
    return [value] if isinstance(value, mx.array) else value


def _check(label: str, kernel: Callable[[], Any], plain: Callable[[], Any]) -> Check:
    result = kernel()
    if result is None:
        problem: str | None = selfcheck.failures[-1] if selfcheck.failures else "it is not in use"
    else:
        problem = selfcheck.mismatch(_results(result), _results(plain()))
    return Check(label, problem, None if problem else _microseconds(kernel), _microseconds(plain))


def check_kernels() -> Iterator[Check]:
    """One check for each kernel that the back end in use has."""
    for label, operation, arguments in _cases():
        if kernel := getattr(backend(), operation, None):
            mx.eval(arguments)
            plain = partial(getattr(reference, operation), *arguments)
            yield _check(label, partial(kernel, *arguments), plain)
    try:
        mpsgraph.runner()
    except InputError:  # it is optional
        return
    x = noise((2048, 4096), mx.float16)
    mpsgraph.gelu(x)
    failed = any(failure.startswith("MPSGraph") for failure in selfcheck.failures)
    yield _check(
        "MPSGraph GELU", lambda: None if failed else mpsgraph.gelu(x), lambda: nn.gelu_approx(x)
    )
