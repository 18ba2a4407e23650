"""A file for each family that has a description, and the model types that belong to it."""

from typing import Any

from ..family import Family
from . import (
    gemma,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    llama,
    ministral3,
    mixtral,
    phi3,
    qwen,
    qwen3_5,
)

FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("llama", "mistral"), llama.LLAMA),
    "ministral3": ministral3.MINISTRAL3,
    "mixtral": mixtral.MIXTRAL,
    "phi3": phi3.PHI3,
    **dict.fromkeys(("qwen2", "qwen2_vl", "qwen2_5_vl"), qwen.QWEN2),
    **dict.fromkeys(("qwen3", "qwen3_vl"), qwen.QWEN3),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe"), qwen.QWEN3),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "prism_hadamard_qwen35"), qwen3_5.QWEN3_5),
    "gemma2": gemma.GEMMA2,
    **dict.fromkeys(("gemma3", "gemma3_text"), gemma.GEMMA3),
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified"), gemma4.GEMMA4),
    "gpt_oss": gpt_oss.GPT_OSS,
    "gpt2": gpt2.GPT2,
    "gpt_neox": gpt_neox.GPT_NEOX,
}


def family_of(config: dict[str, Any]) -> Family | None:
    """The description for a config whose `model_type` is the architecture's own."""
    kind = config["model_type"]
    if kind in ("mistral3", "llava"):  # these wrap a language model of any type
        kind = config["text_config"].get("model_type", "mistral")
    return None if config.get("model_file") else FAMILIES.get(kind)
