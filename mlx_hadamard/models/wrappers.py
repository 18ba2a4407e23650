"""What lies around the language model in each vision or audio model. Names are mlx-vlm's.

A wrapper without a description converts as its language model alone.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from ..portable.unwrapping import FLAT_WRAPPERS
from .settings import Config


@dataclass(frozen=True, kw_only=True)
class Wrapper:
    parts: tuple[str, ...]  # the modules beside the language model: towers and projectors
    # The layers whose output goes into the residual stream, as a pattern. None if it cannot be
    # rotated in any case, and then no part has to change.
    projectors: str | None
    renames: tuple[tuple[str, str], ...] = ()  # from transformers' names, without their `model.`
    has_head: bool = False  # mlx-vlm wants the head's tensors even if they are the embedding's
    always_tied: bool = False  # in mlx-vlm, whatever the config says
    text_keys: Callable[[Config], Config] = lambda config: {}  # mlx-vlm's own, in `text_config`

    def stored_name(self, name: str) -> str | None:
        """The name in mlx-vlm of a source's tensor, or None if it is in none of the parts."""
        name = name.removeprefix("model.")
        for pattern, replacement in self.renames:
            name = re.sub(pattern, replacement, name)
        is_buffer = name.endswith(("position_ids", "inv_freq"))
        return name if name.partition(".")[0] in self.parts and not is_buffer else None


def _gemma3_keys(config: Config) -> Config:
    stated = {
        "mm_tokens_per_image": config.get("mm_tokens_per_image"),
        "rope_global_base_freq": config["text_config"].get("rope_theta"),
    }
    return {key: value for key, value in stated.items() if value is not None}


_LLAVA = Wrapper(
    parts=("vision_tower", "multi_modal_projector"),
    projectors=r"multi_modal_projector\.linear_2",
    renames=((r"^vision_tower\.(?!vision_model\.)", "vision_tower.vision_model."),),
)
_QWEN3 = Wrapper(
    parts=("vision_tower",),
    projectors=r"vision_tower\.(merger|deepstack_merger_list\.\d+)\.linear_fc2",
    renames=((r"^(language_model\.)?visual\.", "vision_tower."),),
)
_IDEFICS3 = Wrapper(
    parts=("vision_model", "connector"),
    projectors=r"connector\.modality_projection\.proj",
    has_head=True,
)

WRAPPERS = {
    **dict.fromkeys(FLAT_WRAPPERS, _IDEFICS3),
    **dict.fromkeys(("llava", "mistral3"), _LLAVA),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), _QWEN3),
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl"), replace(_QWEN3, projectors=r"vision_tower\.merger\.mlp\.2")
    ),
    "gemma3": replace(
        _LLAVA, projectors=None, has_head=True, always_tied=True, text_keys=_gemma3_keys
    ),
    "gemma4": Wrapper(
        parts=("vision_tower", "embed_vision", "audio_tower", "embed_audio"),
        projectors=None,
        always_tied=True,
    ),
}


def wrapped_name(kind: str, name: str) -> str:
    """The name in mlx-vlm of a language model's layer or tensor, from that in mlx-lm."""
    return f"language_model.{name.removeprefix('model.')}" if kind in FLAT_WRAPPERS else name
