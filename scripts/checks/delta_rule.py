"""Compares the chunked delta rule's values and gradients with transformers'. It needs PyTorch."""

import argparse
import sys

import mlx.core as mx
import numpy as np
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from mlx_hadamard.kernels.delta_rule import chunked_delta_rule
from scripts.measuring import Row, report

_BATCH, _HEADS, _SIZE = 2, 4, 128
_NAMES = "y", "state", "dq", "dk", "dv", "dg", "dbeta", "dstate"


def _ours(*arrays: mx.array) -> tuple[mx.array, mx.array]:
    """As transformers' function, which scales q, takes log g, and has the state transposed."""
    q, k, v, logs, beta, state = arrays
    y, state = chunked_delta_rule(q / _SIZE**0.5, k, v, mx.exp(logs), beta, state.swapaxes(2, 3))
    return y, state.swapaxes(2, 3)


def compared(length: int) -> Row:
    """Each error is the largest, over the largest value."""
    rng = np.random.default_rng(length)
    q, k, v, dy = rng.standard_normal((4, _BATCH, length, _HEADS, _SIZE), np.float32)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    rates, beta = rng.random((2, _BATCH, length, _HEADS), np.float32)
    state, d_state = rng.standard_normal((2, _BATCH, _HEADS, _SIZE, _SIZE), np.float32)
    inputs = q, k, v, -rates * np.array([0.001, 0.1, 1, 8], np.float32), beta, state

    values, gradients = mx.vjp(_ours, [*map(mx.array, inputs)], [mx.array(dy), mx.array(d_state)])
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    theirs = torch_chunk_gated_delta_rule(
        *leaves[:3], g=leaves[3], beta=leaves[4], initial_state=leaves[5], output_final_state=True
    )
    torch.autograd.backward(theirs, [torch.tensor(dy), torch.tensor(d_state)])
    wanted = [x.detach().numpy() for x in (*theirs, *(leaf.grad for leaf in leaves))]
    errors = {
        name: float(np.abs(np.array(found) - exact).max() / np.abs(exact).max())
        for name, found, exact in zip(_NAMES, [*values, *gradients], wanted, strict=True)
    }
    return {"length": length, **errors, "ok": max(errors.values()) < 1e-4}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[5, 63, 70, 200, 515])
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    return 0 if all(row["ok"] for row in report(map(compared, args.lengths), args.json)) else 1


if __name__ == "__main__":
    sys.exit(main())
