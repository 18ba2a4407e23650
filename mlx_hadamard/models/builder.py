"""What a family's file wires a decoder layer with. Each method gives the number of a value."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import rope_utils

from .. import compat
from ..kernels import Activation, Attention, Clamped, Heads, Norm, Projection, Prologue, Routing
from ..model_file.corrections.rope import ExactRope
from ..program import ops
from ..program.ops import FIRST_RESULT, NONE, STREAM
from .family import Family, Sublayer, assume, child
from .layers import KernelExperts, KernelLinear, matrix_of, rotation_of, runs_only
from .stacking import Stacks, same_rotation


def _described(rope: Any) -> tuple[mx.array | None, float]:
    """Radians per position and the magnitude, for the kinds of RoPE that are no more than that."""
    if isinstance(rope, ExactRope) and not rope.traditional and rope.steady_up_to == math.inf:
        return mx.array(rope.frequencies(1)), rope.magnitude()
    match type(rope):
        case nn.RoPE if not rope.traditional:
            exponents = mx.arange(0, rope.dims, 2, dtype=mx.float32) / rope.dims
            return rope.scale / rope.base**exponents, 1.0
        case rope_utils.Llama3RoPE | rope_utils.ProportionalRoPE if not rope.traditional:
            return 1 / compat.rope_periods(rope), 1.0
        case rope_utils.YarnRoPE if not rope.traditional:
            return 1 / compat.rope_periods(rope), rope.mscale
    return None, 1.0


def norm_of(module: nn.Module, family: Family) -> Norm:
    if isinstance(module, nn.LayerNorm):
        return Norm(module.weight, module.eps, centred=True, shift=module.get("bias"))
    return Norm(1 + module.weight if family.unit_offset_norms else module.weight, module.eps)


@dataclass(frozen=True)
class LayerBuilder:
    layer: nn.Module
    family: Family
    activation: Activation
    stacks: Stacks | None = None  # without it, each linear layer is called, and may stay lazy
    mpsgraph: bool = False
    instructions: list[ops.Instruction] = field(default_factory=list)

    def emit(self, op: ops.Op, *inputs: int) -> int:
        self.instructions.append(ops.Instruction(op, inputs))
        return FIRST_RESULT + len(self.instructions) - 1

    def module(self, path: str) -> nn.Module:
        found = child(self.layer, path)
        assume(found is not None, f"each decoder layer has {path}")
        return found

    def norm(self, path: str) -> Norm:
        return norm_of(self.module(path), self.family)

    def stacked(self, modules: list[nn.Module]) -> Projection | None:
        ours = all(runs_only(module, KernelLinear) for module in modules)
        return self.stacks.of(modules) if self.stacks and ours else None

    def linear(
        self, x: int, modules: list[nn.Module], before: Prologue = None, residual: int = NONE
    ) -> int:
        """The outputs of `modules`, side by side."""
        if whole := self.stacked(modules):
            return self.emit(ops.Linear(replace(whole, before=before)), x, residual)
        if not all(self.stacked([module]) for module in modules):
            return self.emit(ops.Call(before, tuple(modules)), x, residual)
        assert residual == NONE
        return self.emit(ops.Concatenate(), *(self.linear(x, [each], before) for each in modules))

    def write(
        self, x: int, module: nn.Module, before: Prologue, post_norm: Norm | None, residual: int
    ) -> int:
        """`residual + post_norm(module(before(x)))`."""
        if post_norm is None:
            return self.linear(x, [module], before, residual)
        return self.emit(ops.NormedSum(post_norm), self.linear(x, [module], before), residual)

    def attention(
        self,
        *,
        scale: float,
        rope: Any,
        normed: bool = False,
        softcap: float = 0.0,
        sinks: mx.array | None = None,
    ) -> int:
        """The stream, plus the family's attention. With `normed`, queries and keys have norms."""
        family, sublayer = self.family, self.family.attention
        module, (frequencies, magnitude) = self.module(sublayer.module), _described(rope)
        inputs = [module[name] for name in sublayer.inputs if name in module]
        parts = len(inputs) if len(sublayer.inputs) == 3 else 3
        heads = Heads(
            *family.head_counts(module),
            interleaved=family.interleaved_heads,
            query_norm=self.norm(f"{sublayer.module}.q_norm") if normed else None,
            key_norm=self.norm(f"{sublayer.module}.k_norm") if normed and parts > 1 else None,
            rope=rope,
            frequencies=frequencies,
            magnitude=magnitude,
            gated=family.values == "gated",
            parts=parts,
            values_normed=family.values == "normed",
        )
        if whole := self.stacked(inputs):
            assume(whole.matrix.shape[0] == heads.width, "q, k and v hold the heads")
        qkv = self.linear(STREAM, inputs, self.norm(sublayer.norm))
        attention = Attention(heads=heads, scale=scale, softcap=softcap, sinks=sinks)
        y = self.emit(ops.Attend(attention), qkv)
        if heads.gated:
            y = self.emit(ops.Gate(None, heads.size), qkv, y)
        post_norm = self.norm(sublayer.post_norm) if sublayer.post_norm else None
        return self.write(y, module[sublayer.output], None, post_norm, STREAM)

    def mlp(self, x: int, sublayer: Sublayer, residual: int, post_norm: Norm | None = None) -> int:
        module = self.module(sublayer.module)
        inner = self.linear(x, [module[name] for name in sublayer.inputs], self.norm(sublayer.norm))
        if self.mpsgraph:
            inner = self.emit(ops.MPSGraphGelu(self.activation.gated), inner)
        before = None if self.mpsgraph else self.activation
        return self.write(inner, module[sublayer.output], before, post_norm, residual)

    def has_own_experts(self, path: str) -> bool:
        """Whether `experts` can run those at `path`."""
        module = self.module(path)
        stacks = module.gate_proj, module.up_proj, module.down_proj
        return self.stacks is not None and all(runs_only(x, KernelExperts) for x in stacks)

    def experts(
        self,
        x: int,
        path: str,
        norm: Norm,
        logits: int,
        routing: Routing,
        function: Clamped | None = None,
    ) -> tuple[int, int]:
        """The chosen experts' results and their route: the first inputs of a `Combine`."""
        assume(self.has_own_experts(path), "no expert has an adapter")

        gate, up, down = (self.module(f"{path}.{name}_proj") for name in ("gate", "up", "down"))
        rotation = rotation_of(gate)  # as one object, it says that their input is the same
        experts = ops.Experts(
            gate=Projection(norm, rotation, matrix_of(gate)),
            up=Projection(
                norm, rotation if same_rotation(gate, up) else rotation_of(up), matrix_of(up)
            ),
            function=function or self.activation,
            down=Projection(None, rotation_of(down), matrix_of(down)),
        )
        route = self.emit(ops.Route(routing), logits)
        return self.emit(experts, x, route), route

    def mixture(self, x: int, routing: Routing) -> int:
        """`x` plus a usual mixture, which has `gate` and `switch_mlp` in the place of the MLP."""
        path, norm = self.family.mlp.module, self.norm(self.family.mlp.norm)
        if not self.has_own_experts(f"{path}.switch_mlp"):
            return self.emit(ops.Call(norm, (self.module(path),)), x, x)
        logits = self.linear(x, [self.module(f"{path}.gate")], norm)
        chosen = self.experts(x, f"{path}.switch_mlp", norm, logits, routing)
        return self.emit(ops.Combine(), *chosen, x)
