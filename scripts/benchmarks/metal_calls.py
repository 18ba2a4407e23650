"""What one decoded token asks of the host on the Metal path, beside stock mlx-lm. It needs no Mac.

Each model builds its lazy graph, which is never run. The time is that of building it, and a
dispatch is a node that computes or copies. On a CPU, MLX would spell its fused operations out in
many nodes, so each is replaced here by one, which costs stock less time than it would on a Mac.
"""

import argparse
import io
import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import gated_delta
from mlx_lm.models.cache import make_prompt_cache

from mlx_hadamard import kernels
from mlx_hadamard.checkpoint.building import build
from mlx_hadamard.kernels import dispatch
from mlx_hadamard.kernels.gpu import checked
from mlx_hadamard.models.acceleration import accelerate
from scripts import shapes
from scripts.measuring import Row, medians, report, seconds

STEPS = 20
# Neither figure depends on the widths.
NARROW = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 256)
NARROW |= {"moe_intermediate_size": 64, "num_experts": 16, "num_local_experts": 16}
VIEWS = {"AsStrided", "Broadcast", "Depends", "ExpandDims", "Flatten", "Reshape", "Slice", "Split"}
VIEWS |= {"Squeeze", "StopGradient", "Transpose", "Unflatten"}


def one_node(x: mx.array, *others: Any, **_: Any) -> mx.array:
    arrays = [each for each in others[:2] if isinstance(each, mx.array)]
    return mx.cumsum(mx.depends(x, arrays) if arrays else x, axis=-1)


def recurrence(q: mx.array, k: mx.array, v: mx.array, *others: Any) -> tuple[mx.array, mx.array]:
    g, beta, state, _ = others
    y = one_node(mx.depends(v, [q, k, g, beta, state]))
    return y, mx.depends(state, [y])


def as_on_a_mac() -> None:
    real_kernel = mx.fast.metal_kernel
    mx.fast.metal_kernel = lambda *a, **k: partial(real_kernel(*a, **k), stream=mx.gpu)
    mx.fast.rms_norm = mx.fast.rope = mx.fast.scaled_dot_product_attention = one_node
    gated_delta.gated_delta_ops = recurrence
    checked.trusted = lambda *_: True
    dispatch.on_cpu = dispatch.transforming = kernels.transforming = kernels.on_cpu = lambda: False


def nodes(results: list[Any]) -> Counter[str]:
    mx.export_to_dot(
        graph := io.StringIO(), *(x for _, x in tree_flatten(results) if isinstance(x, mx.array))
    )
    names = re.findall(r'label ="(\w+)", shape=rectangle', graph.getvalue())
    return Counter(name for name in names if name not in VIEWS)


def after_a_prompt(model: nn.Module) -> Callable[[], list[Any]]:
    cache = make_prompt_cache(model)
    model(mx.zeros((1, 8), mx.int32), cache=cache)
    return lambda: [model(mx.array([[5]]), cache=cache), [layer.state for layer in cache]]


def dispatches(model: nn.Module) -> Counter[str]:
    step = after_a_prompt(model)
    before = nodes(earlier := [step(), step()])
    return nodes([earlier, step()]) - before


def microseconds(model: nn.Module) -> float:
    cache, token = make_prompt_cache(model), mx.array([[5]])
    model(mx.tile(token, (1, 8)), cache=cache)
    return 1e6 * statistics.median(seconds(lambda: model(token, cache=cache)) for _ in range(STEPS))


def compared(name: str) -> Row:
    config = {
        key: min(x, NARROW[key]) if key in NARROW else x for key, x in shapes.MODELS[name].items()
    }
    weights = shapes.packed_weights(
        config := {"head_dim": 128, "vocab_size_per_layer_input": 256} | config
    )
    models = {"ours": accelerate(*shapes.rotated(config, weights)), "stock": build(config, weights)}
    mx.eval([model.parameters() for model in models.values()])
    row: Row = {"what": name}

    def measure(x: mx.array) -> mx.array:
        times = medians({key: partial(microseconds, model) for key, model in models.items()}, 5)
        row.update({f"{key} µs": time for key, time in times.items()})
        row.update(
            {f"{key} dispatches": dispatches(model).total() for key, model in models.items()}
        )
        return x

    with tempfile.TemporaryDirectory() as scratch:  # only an export may name a Metal kernel here
        mx.export_function(f"{scratch}/unused.mlxfn", measure, mx.array(0))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=shapes.MODELS, default=list(shapes.MODELS))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if mx.is_available(mx.gpu):
        parser.error("Run this with MLX's CPU build.")
    as_on_a_mac()
    report(map(compared, args.only), args.json)


if __name__ == "__main__":
    main()
