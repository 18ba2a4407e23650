"""Phi-3: Llama, with q, k and v in one layer, and gate and up in another."""

from dataclasses import replace

from ..family import Family
from .llama import GLU, LLAMA, QKV

PHI3 = Family(
    attention=replace(QKV, inputs=("qkv_proj",)),
    mlp=replace(GLU, inputs=("gate_up_proj",)),
    head_counts=LLAMA.head_counts,
    wire=LLAMA.wire,
)
