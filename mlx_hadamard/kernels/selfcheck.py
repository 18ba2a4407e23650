"""Compares a kernel with its reference on this machine, before it is first trusted."""

import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..model_file.trellis import BAND
from .operands import (
    RANGE_DTYPE,
    SEGMENT,
    CachedTokens,
    Matrix,
    Scheme,
    TrellisScheme,
    affine_matrix,
)

Results = Sequence[mx.array]
# The same work by a kernel, and by what would run in its place. Each call builds a new graph.
Contest = Callable[[], tuple[Callable[[], object], Callable[[], object]]]

# Relative error in the norm. A float32 reference may itself multiply in TF32.
_TOLERANCE = {mx.float32: 2e-3, mx.float16: 4e-3, mx.bfloat16: 2e-2}

# A kernel is dropped only if it is slower by so much, so that noise seldom changes what runs.
_MARGIN = 1.25
_ROUNDS, _CALLS = 4, 8  # a GPU takes longer to wake than to run one kernel


class Timing(NamedTuple):
    kernel: str
    microseconds: float
    reference_microseconds: float

    @property
    def kept(self) -> bool:
        return self.microseconds <= _MARGIN * self.reference_microseconds


_verdicts: dict[Hashable, bool] = {}
failures: list[str] = []
timings: list[Timing] = []


def noise(
    shape: Sequence[int], dtype: mx.Dtype = mx.float32, seed: int = 0, lazy: bool = False
) -> mx.array:
    """Normal values that leave MLX's own random state alone."""
    if lazy:
        return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)
    return mx.array(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def exact_sweep(
    rows: int, columns: int, candidates: int, matrices: int = 1
) -> tuple[mx.array, mx.array, mx.array, mx.array, mx.array, mx.array]:
    """Arrays for `sweep`. Small multiples of powers of two add up exactly, so no rounding and no
    choice can go either way."""
    weight, index = mx.round(noise((rows, columns)) * 4) / 4, mx.arange(columns)
    shifts = mx.eye(columns, k=1) - mx.eye(columns, k=5)
    feedback = mx.concatenate([shifts * ((index + n + 1) % 2 == 0) for n in range(matrices)])
    scales = mx.array([0.5, 0.25, 1.0])[mx.arange(rows * candidates).reshape(rows, -1) % 3]
    biases = mx.round(noise((rows, candidates), seed=2) * 4 - 4) / 4
    return weight, weight[::-1] / 2, feedback, 1.0 + mx.arange(len(feedback)) % 3, scales, biases


def noisy_tokens(precise: mx.array, bits: int, group_size: int, seed: int) -> CachedTokens:
    """A short cache, lazily, whose packed tokens come before `precise`."""
    batch, heads, _, size = precise.shape
    dense, offsets, multiplier = (
        noise((batch, heads, count, size), dtype, 10 * seed + count, lazy=True)
        for count, dtype in ((2 * SEGMENT, RANGE_DTYPE), (2, precise.dtype), (1, mx.float32))
    )
    packed = affine_matrix(Scheme(bits, group_size), *mx.quantize(dense, group_size, bits))
    return CachedTokens(precise, packed, offsets, multiplier + mx.sign(multiplier), SEGMENT + 32)


def mismatch(results: Results, expected: Results) -> str | None:
    """How the results differ by more than their dtype's rounding, if they do."""
    for result, wanted in zip(results, expected, strict=True):
        if result.shape != wanted.shape:
            return f"its result has the shape {result.shape}, not {wanted.shape}"
        mx.eval(result, wanted)
        a, b = (
            np.array(x if x.dtype == mx.uint32 else x.astype(mx.float32), np.float64)
            for x in (result, wanted)
        )
        error = np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30)
        if not error <= _TOLERANCE.get(result.dtype, 0):
            return f"its relative error is {error:.2g}"
    return None


def _microseconds(work: Callable[[], object]) -> float:
    """The device's alone: a compiled step does not pay for Python."""
    graphs, began = [work() for _ in range(_CALLS)], time.perf_counter()
    mx.eval(graphs)
    return 1e6 * (time.perf_counter() - began) / _CALLS


def wins(name: str, contest: Contest) -> bool:
    """The two take turns, since a GPU's clock rises as it works. The first round compiles."""
    both = contest()
    rounds = [list(map(_microseconds, both)) for _ in range(_ROUNDS)]
    timings.append(Timing(name, *np.min(rounds, axis=0).tolist()))
    return timings[-1].kept


def trusted(
    name: str,
    variant: Hashable,
    trial: Callable[[], tuple[Results, Results]],
    contest: Contest | None = None,
) -> bool:
    """Whether a variant of a kernel is right, and wins its `contest` if it has one.

    `trial` gives its results and the reference's. Both run once.
    """
    if (key := (variant, contest is None)) not in _verdicts:
        try:
            problem = mismatch(*trial())
            _verdicts[key] = problem is None and (contest is None or wins(name, contest))
        except Exception as error:  # a compiler's or a driver's, of any type
            problem, _verdicts[key] = (str(error).strip() or repr(error))[:300], False
        if problem is not None:
            failures.append(f"{name}: {problem}")
        if problem is not None and len(failures) == 1:
            warnings.warn(
                f"The {name} kernel failed its self-check, so MLX's own operations run in its "
                f"place. Run `mlx-hadamard doctor`. ({problem})",
                stacklevel=1,
            )
    return _verdicts[key]


def noisy_trellis(like: Matrix, experts: tuple[int, ...] = (), bands: int = 3) -> Matrix:
    """A matrix with the width, the dtypes and the rates of `like`, in no more bands than it has.

    Metal compiles another kernel for the table of fewer than three.
    """
    assert like.trellis is not None
    rates = sorted({run._replace(bands=1) for run in like.trellis.runs})
    bands = min(bands, sum(run.bands for run in like.trellis.runs))
    runs, width = (*rates, *rates[:1] * (bands - len(rates))), like.shape[1]
    layout = like.trellis._replace(rows=BAND * len(runs) - 28, runs=runs)
    rng, words = np.random.default_rng(0), sum(run.words for run in runs)
    parts = {
        "cell_scales": noise((*experts, len(runs), width // layout.group_size), seed=1),
        "output_scales": noise((*experts, layout.rows), seed=2),
        "positions": mx.array(rng.permutation(layout.rows)),
    }
    return Matrix(
        mx.array(rng.integers(0, 2**32, (*experts, words, width), np.uint32)),
        scheme=TrellisScheme.of(layout),
        parts={name: parts[name].astype(x.dtype) for name, x in like.parts.items()},
        bias=None if like.bias is None else noise((*experts, layout.rows), like.bias.dtype),
        input_scheme=like.input_scheme,
    )


def exact_trellis_sweep(
    bands: int, columns: int, matrices: int = 1
) -> tuple[mx.array, mx.array, mx.array, mx.array]:
    """Arrays for `trellis_sweep`. Like the codes' values they are multiples of 1/512, so the costs
    of the good paths add up exactly."""
    weight = mx.round(noise((bands * BAND, columns)) * 512) / 512
    feedback = mx.concatenate([mx.eye(columns, k=1) * (n % 2 * 2 - 1) for n in range(matrices)])
    return weight, mx.round(weight[::-1] * 64) / 512, feedback, mx.ones(bands)
