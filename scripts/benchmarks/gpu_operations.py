"""The parts of benchmark_gpu.py that time one operation: a kernel, a matmul or the solver."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.quant.gptq import gptq_quantize

from mlx_hadamard import kernels
from mlx_hadamard.kernels import (
    Activation,
    Matrix,
    Norm,
    Rotation,
    Scheme,
    TrellisScheme,
    affine_matrix,
    reference,
)
from mlx_hadamard.kernels.gpu import backend as gpu
from mlx_hadamard.model_file.trellis import Run, TrellisLayout
from mlx_hadamard.quant.factors import factorize
from mlx_hadamard.quant.feedback import quantize
from scripts.measuring import Row, medians, seconds


def normal(*shape: int, dtype: mx.Dtype = mx.bfloat16) -> mx.array:
    x = mx.random.normal(shape).astype(dtype)
    mx.eval(x)
    return x


def microseconds(runs: dict[str, Callable[[], Any]], calls: int = 20) -> dict[str, float]:
    def trial(run: Callable[[], Any]) -> float:
        lazy = [run() for _ in range(calls)]
        return 1e6 * seconds(lambda: mx.eval(lazy)) / calls

    return medians({name: partial(trial, run) for name, run in runs.items()}, 7)


def error(found: mx.array, wanted: mx.array) -> float:
    found, wanted = found.astype(mx.float32), wanted.astype(mx.float32)
    return (mx.linalg.norm(found - wanted) / mx.linalg.norm(wanted)).item()


def copy_bytes_per_second() -> float:
    x = normal(32768, 8192)
    return 2e6 * x.nbytes / microseconds({"copy": lambda: -x}, 10)["copy"]


def fused_kernels() -> Iterator[Row]:
    """The copy is MLX's negation of an array that makes it move as many bytes as the kernel."""
    rows, width = 16384, 4096
    gain, signs = normal(width), mx.sign(normal(width, dtype=mx.float32))
    cases: list[tuple[str, Any, int]] = [("transform", None, 2**n) for n in range(6, 13)]
    cases += [("RMSNorm", Norm(gain, 1e-5), 64), ("LayerNorm", Norm(gain, 1e-5, True, gain), 64)]
    for name, function, gated in (
        ("SwiGLU", "silu", True), ("GeGLU tanh", "gelu_tanh", True), ("GeGLU", "gelu", True),
        ("GELU tanh", "gelu_tanh", False), ("GELU", "gelu", False),
    ):  # fmt: skip
        cases.append((name, Activation(function, gated), 64))
    for name, before, block in cases:
        x = normal(rows, width * (1 + getattr(before, "gated", False)))
        moved, arguments = (
            normal(rows, (x.shape[1] + width) // 2),
            (x, before, Rotation(signs, block)),
        )
        runs = {"ours": kernels.transform, "reference": reference.transform}
        runs = {key: partial(run, *arguments) for key, run in runs.items()}
        times = microseconds(runs | {"copy": partial(mx.negative, moved)})
        yield {
            "what": f"{name}, block {block}", **{f"{key}_us": t for key, t in times.items()},
            "over_copy": times["ours"] / times["copy"],
            "error": error(runs["ours"](), runs["reference"]()),
        }  # fmt: skip


def matmuls() -> Iterator[Row]:
    """The three ways to multiply by a packed matrix. Their crossings set the back end's limits."""
    packed, scales, biases = mx.quantize(normal(14336, 4096), 64, 4)
    matrix = affine_matrix(Scheme(4, 64), packed, scales, biases)
    for rows in (1, 2, 4, 8, 16, 256, 512, 2048):
        x = normal(rows, 4096)
        runs = {
            "mlx_us": partial(reference.linear, x, matrix),
            "unpacked_us": lambda x=x: x @ gpu.unpacked(matrix, x.dtype).T,
        }
        if rows <= 16 and mx.cuda.is_available():
            runs["ours_us"] = partial(kernels.linear, x, matrix)
        yield {"what": f"14336 × 4096, {rows} rows", **microseconds(runs)}


def matvecs() -> Iterator[Row]:
    """One row of x, for each of Llama-3-8B's shapes. Each call reads other weights."""
    for rows, width in (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336):
        x, signs = normal(1, width), Rotation(mx.ones(width), 64)
        layout = TrellisLayout(rows, 32, (Run(rows // 64, 6, 13),), mixed=True, reordered=False)
        parts = {"cell_scales": normal(rows // 64, width // 32), "output_scales": normal(rows)}
        kinds: dict[str, list[Matrix]] = {"trellis_us": [], "affine_us": []}
        for _ in range(10):
            rings = normal(6 * rows // 64, 2 * width).view(mx.uint32)
            kinds["trellis_us"].append(Matrix(rings, scheme=TrellisScheme.of(layout), parts=parts))
            kinds["affine_us"].append(
                affine_matrix(Scheme(4, 64), *mx.quantize(normal(rows, width)))
            )

        def chain(matrices: list[Matrix], x: mx.array = x, signs: Rotation = signs) -> mx.array:
            for matrix in matrices:  # each waits for the last, as in a model
                y = kernels.linear(x, matrix, None, signs)
                x = mx.depends(x, y)
            return y

        times = microseconds({key: partial(chain, each) for key, each in kinds.items()})
        yield {"what": f"{rows} × {width}", **{key: t / 10 for key, t in times.items()}}


class OneLayer(nn.Module):
    def __init__(self, weight: mx.array) -> None:
        super().__init__()
        self.layer = nn.Linear(weight.shape[1], len(weight), bias=False)
        self.layer.weight = weight[:]

    def __call__(self, x: mx.array) -> mx.array:
        return self.layer(x)


def solver() -> Iterator[Row]:
    """From calibration inputs to packed codes. mlx-lm's runs once, after a smaller warm-up."""
    mixing = mx.eye(4096) + normal(4096, 4096, dtype=mx.float32) / 64
    x, weight = (normal(8192, 4096) @ mixing).astype(mx.bfloat16), normal(4096, 4096)
    solved = {}

    def ours() -> None:
        solved["ours"] = quantize(
            weight, factorize(kernels.gram(x), 64), Scheme(4, 64), mx.bfloat16
        )
        mx.eval(solved["ours"].weight)

    def theirs(width: int) -> None:
        model = OneLayer(weight[:, :width])
        gptq_quantize(model, x[None, :, :width], 4, 64, 4, 64, batch_size=1)
        mx.eval(model.parameters())
        layer = model.layer
        solved["peer"] = affine_matrix(Scheme(4, 64), layer.weight, layer.scales, layer.biases)

    theirs(128)
    times = medians({"ours_s": partial(seconds, ours)}, 5) | {
        "peer_s": seconds(lambda: theirs(4096))
    }
    exact = x.astype(mx.float32) @ weight.T
    errors = {
        f"{k}_error": error(x @ reference.dequantize(m, mx.float32).T, exact)
        for k, m in solved.items()
    }
    yield {
        "what": "solving 4096 × 4096",
        **times,
        "ratio": times["peer_s"] / times["ours_s"],
        **errors,
    }
