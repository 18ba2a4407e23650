"""CUDA's launches for a mixture's experts, on a GPU or through the shim."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard.kernels import (
    Activation,
    Clamped,
    Norm,
    Projection,
    Rotation,
    Routing,
    Scheme,
    affine_matrix,
)
from mlx_hadamard.kernels.gpu import cuda
from mlx_hadamard.kernels.gpu.jit import one_by_one
from mlx_hadamard.kernels.gpu.launches import Opened
from mlx_hadamard.kernels.gpu.tensor_cores import grouped, routed
from mlx_hadamard.model_file.trellis import Run
from support import oracle
from support.matrices import coded, in_mxfp4
from support.oracle import assert_close, normal, wide

pytestmark = pytest.mark.usefixtures("on_cuda")
WIDTH, INNER = 160, 192
SILU, CLAMPED = Activation("silu", True), Clamped(1.702, 0.8)


def stack(codec, experts, rows, columns, dtype, seed):
    """And its values, of about the size that keeps an input's."""
    if codec == "mxfp4":
        matrix, dense = in_mxfp4(experts, rows, columns)
        return replace(matrix, bias=normal(experts, rows, dtype=dtype, seed=seed)), dense
    if codec == "trellis":
        runs = Run(2, 6, 13), Run(1, 4 + seed, 12)
        matrix = coded(runs, columns, experts=(experts,), dtype=dtype, rows=rows)
        scales = {"output_scales": matrix.parts["output_scales"] / 64}
        matrix, unpack = matrix.with_tensors(matrix.tensors | scales), oracle.unpack_trellis
    else:
        values = normal(experts, rows, columns, dtype=dtype, seed=seed) / columns**0.5
        matrix, unpack = (
            affine_matrix(Scheme(codec, 32), *mx.quantize(values, 32, codec)),
            oracle.unpack,
        )
    return matrix, np.array([unpack(matrix.rows(i)) for i in range(experts)])


def mixture(codec, experts, dtype, function):
    """Its projections, and what they make of tokens with their choices, in float64."""
    norm, signs = Norm(normal(WIDTH, dtype=dtype), 1e-5), Rotation(normal(WIDTH, seed=1), 32)
    steps = (norm, signs), (norm, signs), (None, Rotation(normal(INNER), 64))
    shapes = (INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)
    stacks = [stack(codec, experts, *shape, dtype, seed) for seed, shape in enumerate(shapes)]

    def product(n, x, indices):
        (matrix, dense), x = stacks[n], oracle.transform(x, *steps[n])
        y = (dense[indices] @ x[..., None])[..., 0]
        return y if matrix.bias is None else y + wide(matrix.bias)[indices]

    def exactly(x, indices):
        gate, up = (product(n, wide(x)[..., None, :], indices) for n in (0, 1))
        if function is CLAMPED:
            gate, up = np.minimum(gate, 0.8), np.clip(up, -0.8, 0.8)
            return product(2, gate / (1 + np.exp(-1.702 * gate)) * (up + 1), indices)
        return product(2, oracle.FUNCTIONS["silu"](gate) * up, indices)

    return [Projection(*own, x) for own, (x, _) in zip(steps, stacks, strict=True)], exactly


@pytest.mark.parametrize(
    ("codec", "experts", "dtype", "function", "among_all"),
    [
        (4, 70, mx.bfloat16, SILU, True),
        ("trellis", 6, mx.float16, SILU, False),
        ("mxfp4", 5, mx.bfloat16, CLAMPED, False),
    ],
)
def test_a_step_routes_and_sums_inside_its_products(codec, experts, dtype, function, among_all):
    (gate, up, down), exactly = mixture(codec, experts, dtype, function)
    routing = Routing(3, among_all, normal(experts, dtype=dtype) if among_all else None)
    x, residual, shared = (normal(2, 1, WIDTH, dtype=dtype, seed=seed) for seed in range(3))
    logits = mx.round(2 * normal(2, 1, experts, dtype=dtype)) / 2 - mx.array([[[0]], [[9]]])
    logits[0, 0, -2:] = logits.max()  # a tie, which the first wins
    indices = np.argsort(-wide(logits), kind="stable")[..., :3]
    weights = np.take_along_axis(np.exp(wide(logits)), indices, -1)
    if among_all:
        weights *= wide(routing.scales)[indices] / np.exp(wide(logits)).sum(-1, keepdims=True)
    else:
        weights /= weights.sum(-1, keepdims=True)
    wanted = (exactly(x, indices) * weights[..., None]).sum(-2)
    others = (None,)
    if among_all:
        others = residual / 64, shared / 64, shared[..., :1]
        wanted += wide(others[0]) + wide(others[1]) / (1 + np.exp(-wide(others[2])))

    gates, ups = (routed.spread_out(x, logits, routing, own) for own in (gate, up))
    opened = Opened(ups[-1].promised[0], function)
    last = routed.summed_up(gates[-1].promised, opened, down, *others)
    assert len(launches := [*gates, *ups, *last]) == 3
    assert_close(one_by_one(launches)[0], wanted, 0.02 if dtype == mx.bfloat16 else 0.003)


@pytest.mark.parametrize(
    ("codec", "dtype", "function"),
    [(3, mx.float16, SILU), ("trellis", mx.bfloat16, SILU), ("mxfp4", mx.bfloat16, CLAMPED)],
)
def test_a_prompt_in_blocks_on_a_consumer_card(monkeypatch, codec, dtype, function):
    monkeypatch.setattr(cuda, "shared_memory", lambda: 101_376)
    stacks, exactly = mixture(codec, 5, dtype, function)
    x = normal(1, 35, WIDTH, dtype=dtype)
    indices = np.array([[[3, 0 if n < 32 else 4 if n < 34 else 1] for n in range(35)]])  # not 2
    launches = grouped.through_experts(x, mx.array(indices), stacks, function)
    assert [each.file for each in launches].count("stage.cu") == 2
    assert max(each.shared_bytes for each in launches) <= 101_376
    tolerance = 0.02 if dtype == mx.bfloat16 else 0.003
    assert_close(one_by_one(launches)[0], exactly(x, indices), tolerance)


def test_a_gate_and_an_up_that_are_rotated_differently_are_staged_apart():
    (gate, up, down), _ = mixture(4, 3, mx.float16, SILU)
    up = replace(up, rotation=Rotation(-up.rotation.multiplier, 32))
    x, indices = normal(1, 3, WIDTH, dtype=mx.float16), mx.array([[[0], [2], [0]]])
    found, usual = (
        one_by_one(grouped.through_experts(x, indices, (gate, own, down), SILU))[0]
        for own in (up, replace(up, rotation=gate.rotation))
    )
    assert_close(found, -usual)
