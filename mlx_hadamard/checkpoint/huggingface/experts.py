"""Brings experts into mlx-lm's layout: a stack each of gate, up and down matrices.

transformers saves a tensor for each expert, or two stacks with gate and up joined. Each of mlx-lm's
architectures reads only the layout that its first model was published in.
"""

import re

import mlx.core as mx

Weights = dict[str, mx.array]

_STACK = re.compile(r"(.*\.\d+\.)(\w+)(?:\.\w+)*\.(gate|up|down)_proj\.weight")
_JOINED = ("experts.gate_up_proj", "experts.down_proj")
_OLDER_NAMES = {"gate": "w1", "down": "w2", "up": "w3"}


def gpt_oss_as_packed(weights: Weights) -> Weights:
    """Unquantized, its experts are (experts, in, out). mlx-lm knows only MXFP4's (out, in)."""
    transposed = {
        f"{k}.weight": x.swapaxes(1, 2) for k, x in weights.items() if k.endswith(_JOINED)
    }
    return {name: x for name, x in weights.items() if not name.endswith(_JOINED)} | transposed


def inputs_first(weights: Weights, width: int) -> Weights:
    """As Qwen3-VL was published: (experts, in, out). One stack may be square, but never both."""
    transposed = any(
        x.shape[1 if name.endswith(_JOINED[0]) else 2] != width
        for name, x in weights.items()
        if name.endswith(_JOINED)
    )
    return {
        k: x.swapaxes(1, 2) if transposed and k.endswith(_JOINED) else x for k, x in weights.items()
    }


def single_experts(weights: Weights) -> Weights:
    """A tensor for each expert, in place of the joined stacks."""
    weights = dict(weights)
    for name in [name for name in weights if name.endswith(_JOINED[0])]:
        experts = name.rpartition(".")[0]
        _split_joined(weights, experts)
        for part in _OLDER_NAMES:
            stack = enumerate(weights.pop(f"{experts}.{part}_proj"))
            weights |= {f"{experts}.{index}.{part}_proj.weight": x for index, x in stack}
    return weights


def _from_single(weights: Weights, experts: str, part: str, count: int) -> mx.array | None:
    for name in f"{part}_proj", _OLDER_NAMES[part]:
        names = [f"{experts}.{index}.{name}.weight" for index in range(count)]
        if all(each in weights for each in names):
            return mx.stack([weights.pop(each) for each in names])
    return None


def _split_joined(weights: Weights, experts: str) -> None:
    if (joined := weights.pop(f"{experts}.gate_up_proj", None)) is not None:
        weights[f"{experts}.gate_proj"], weights[f"{experts}.up_proj"] = mx.split(joined, 2, axis=1)


def stacked_experts(weights: Weights, expected: Weights) -> Weights:
    """`weights`, with each stack that `expected` has and they lack made from another layout."""
    weights = dict(weights)
    for name in sorted(expected.keys() - weights.keys()):
        # In memory, transformers 5 calls every mixture `mlp`.
        if (renamed := name.replace(".block_sparse_moe.", ".mlp.")) in weights:
            weights[name] = weights.pop(renamed)
        elif expected[name].ndim == 3 and (match := _STACK.fullmatch(name)):
            layer, module, part = match.groups()
            for experts in f"{layer}{module}.experts", f"{layer}mlp.experts", f"{layer}experts":
                _split_joined(weights, experts)
                stack = weights.pop(f"{experts}.{part}_proj", None)
                if stack is None:
                    stack = _from_single(weights, experts, part, len(expected[name]))
                if stack is not None:
                    weights[name] = stack
                    break
    return weights
