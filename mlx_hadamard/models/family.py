"""What a family's file states. Names are those of mlx-lm's modules.

A family without a description still converts and runs. With one, it is compiled into a program.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import mlx.nn as nn

from ..program.ops import Embedding


class Unsupported(Exception):
    """The model is not as its family's file assumes, so mlx-lm's forward pass must run it."""


def assume(condition: bool, what: str) -> None:
    if not condition:
        raise Unsupported(f"A program assumes that {what}.")


def child(module: nn.Module, path: str) -> nn.Module | None:
    for name in path.split("."):
        if (module := module.get(name)) is None:
            return None
    return module


@dataclass(frozen=True)
class Sublayer:
    """`x + post_norm(output(f(inputs(norm(x)))))`. The linears are children of `module`.

    In a `gated` sublayer, f is `activation(gate) * up`, where `up` is the last input, or the second
    half of the only one. A decoder layer may lack inputs but the first.
    """

    norm: str
    module: str
    inputs: tuple[str, ...]
    output: str
    post_norm: str | None = None
    gated: bool = False

    def found_in(self, layer: nn.Module) -> bool:
        """False where a decoder layer has something else in this place, such as experts."""
        return child(layer, f"{self.module}.{self.inputs[0]}") is not None


@dataclass(frozen=True, kw_only=True)
class Family:
    """The *model* is mlx-lm's language model, and its *body* the module with the decoder layers."""

    attention: Sublayer
    mlp: Sublayer
    # Of the attention's module: the numbers of query and key heads, and the size of a head.
    head_counts: Callable[[nn.Module], tuple[int, int, int]]
    wire: Callable[[Any], object]  # gives a `LayerBuilder` a decoder layer's operations
    # Each of the body, and the last two also of a layer's index.
    embedding: Callable[[nn.Module], Embedding] = lambda body: Embedding(table=body.embed_tokens)
    window: Callable[[nn.Module, int], int | None] = lambda body, index: None
    kv_source: Callable[[nn.Module, int], int | None] = lambda body, index: None
    softcap: Callable[[nn.Module], float | None] = lambda model: None  # of the logits
    # A layer is those two and nothing else, and its attention is unchanged from v to the output.
    plain: bool = True
    # Between the value layer and the attention's output, if it is not `plain`: "gated" multiplies
    # each channel, and "normed" divides each head by its size, and may share it with later layers.
    values: Literal["untouched", "gated", "normed"] = "untouched"
    activation: str = "silu"  # unless the config names one under `activation_key`
    activation_key: str = "hidden_act"
    interleaved_heads: bool = False
    unit_offset_norms: bool = False  # the gain is 1 + weight
    # The last parts of paths outside the decoder layers.
    layers: str = "layers"
    final_norm: str = "norm"
    head: str = "lm_head"
