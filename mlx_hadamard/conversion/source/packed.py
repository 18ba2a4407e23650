"""Experts that are published in MXFP4, as gpt-oss's are, and are best left so."""

import mlx.nn as nn

from ...kernels import Scheme
from ...models.layers import EXPERTS
from ...quant.codecs.registry import codec_name, scheme_of
from ..recipe import Target


def mxfp4_experts(model: nn.Module) -> dict[str, Scheme]:
    stacks = ((path, scheme_of(x)) for path, x in model.named_modules() if isinstance(x, EXPERTS))
    return {path: scheme for path, scheme in stacks if scheme and codec_name(scheme) == "mxfp4"}


def kept_experts(experts: dict[str, Scheme], target: Target) -> dict[str, Scheme]:
    """Those that an ordinary MLX model of this size can hold without any loss.

    Rotating or scaling them would move their weights off the grid that they already lie on.
    """
    asked, budget = target.scheme, target.bpw or target.size
    if target.plan.at_run_time or asked is None or budget or target.act_bits:
        return {}
    return {p: own for p, own in experts.items() if own.bits <= asked.bits and not target.pinned(p)}
