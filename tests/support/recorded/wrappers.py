"""Tiny vision models as transformers saves them, and for each a prompt with a drawn image."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from .. import seeded
from ..seeded import Config

RECORD = Path(__file__).parents[2] / "fixtures/wrappers.json"
RECORDED = ("gemma3", "gemma4", "idefics3", "mistral3", "qwen3_5", "qwen3_vl")
IMAGE, START, END, AUDIO, VIDEO = 259, 258, 257, 256, 255
SIDE, PATCH = 32, 4
_PATCHES = SIDE // PATCH
_SIGLIP = dict(
    hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2,
    image_size=SIDE, patch_size=PATCH,
)  # fmt: skip
_QWEN_TOWER = dict(depth=2, num_heads=2, patch_size=PATCH, spatial_merge_size=2)
_QWEN3_TOWER = _QWEN_TOWER | dict(
    hidden_size=32, intermediate_size=48, out_hidden_size=128, num_position_embeddings=36
)
_QWEN = dict(
    image_token_id=IMAGE, video_token_id=VIDEO, vision_start_token_id=START, vision_end_token_id=END
)
_MROPE = dict(rope_type="default", rope_theta=500.0, mrope_section=[6, 5, 5])
_QWEN3_TEXT = dict(head_dim=32, rope_parameters=_MROPE | dict(mrope_interleaved=True))
_DEEP_STACK = _QWEN3_TOWER | dict(deepstack_visual_indexes=[0, 1])


@dataclass(frozen=True)
class Wrapper:
    family: str  # of the language model, in `seeded.FAMILIES`
    text_type: str
    tower: Config
    outer: Config
    text: Config = field(default_factory=dict)
    image_tokens: int = 16

    def config(self, kind: str, **changes: Any) -> Config:
        text = seeded.family_config(self.family, **self.text | changes)
        text = text.get("text_config", text) | {"model_type": self.text_type}
        parts = dict(text_config=text, vision_config=self.tower)
        tie = {"tie_word_embeddings": text["tie_word_embeddings"]}
        return {"model_type": kind} | parts | tie | self.outer


_GEMMA4 = Wrapper(
    "gemma4_text",
    "gemma4_text",
    dict(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2,
        num_key_value_heads=2, head_dim=16, patch_size=PATCH, pooling_kernel_size=2,
        position_embedding_size=16, use_clipped_linears=True,
    ),
    dict(
        image_token_id=IMAGE, audio_token_id=AUDIO, video_token_id=VIDEO,
        audio_config=dict(
            hidden_size=32, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=32,
            subsampling_conv_channels=[128, 8],
        ),
    ),
    dict(pad_token_id=0),
)  # fmt: skip
_IDEFICS3 = Wrapper("llama", "llama", _SIGLIP, dict(image_token_id=IMAGE, pad_token_id=2))
WRAPPERS = {
    "qwen3_5": Wrapper("qwen3_5", "qwen3_5_text", _QWEN3_TOWER, _QWEN),
    "qwen3_5_moe": Wrapper("qwen3_5_moe", "qwen3_5_moe_text", _QWEN3_TOWER, _QWEN),
    "gemma3": Wrapper(
        "gemma3_text",
        "gemma3_text",
        _SIGLIP | dict(vision_use_head=False),
        dict(image_token_index=IMAGE, mm_tokens_per_image=16),
        dict(sliding_window=32),
    ),
    "gemma4": _GEMMA4,
    "mistral3": Wrapper(
        "ministral3",
        "ministral3",
        _SIGLIP | dict(model_type="pixtral", head_dim=16, hidden_act="silu"),
        dict(image_token_index=IMAGE, multimodal_projector_bias=True),
        dict(tie_word_embeddings=True),
    ),
    "idefics3": _IDEFICS3,
    "smolvlm": Wrapper("llama", "llama", _SIGLIP, _IDEFICS3.outer, dict(tie_word_embeddings=False)),
    "qwen3_vl": Wrapper("qwen3", "qwen3_vl_text", _DEEP_STACK, _QWEN, _QWEN3_TEXT),
    "qwen3_vl_moe": Wrapper(
        "qwen3_moe", "qwen3_vl_moe_text", _DEEP_STACK, _QWEN, _QWEN3_TEXT | dict(mlp_only_layers=[])
    ),
    "qwen2_vl": Wrapper(
        "qwen2",
        "qwen2_vl_text",
        _QWEN_TOWER | dict(embed_dim=32, hidden_size=128, mlp_ratio=2),
        _QWEN,
        dict(rope_parameters=_MROPE),
    ),
    "qwen2_5_vl": Wrapper(
        "qwen2",
        "qwen2_5_vl_text",
        _QWEN_TOWER
        | dict(hidden_size=32, intermediate_size=48, out_hidden_size=128, window_size=16)
        | dict(fullatt_block_indexes=[1]),
        _QWEN,
        dict(rope_parameters=_MROPE),
    ),
    "llava": Wrapper(
        "qwen2",
        "llama",
        _SIGLIP | dict(model_type="clip_vision_model"),
        dict(image_token_index=IMAGE),
        image_tokens=64,
    ),
}


def write(folder: Path, config: Config, shapes: dict[str, list[int]]) -> Path:
    """`config` and `shapes` are what transformers saved."""
    weights = {}
    for name, shape in shapes.items():
        is_kernel = len(shape) > 3 or (len(shape) == 3 and "conv" in name)
        drawn = (shape[0], math.prod(shape[1:])) if is_kernel else tuple(shape)
        family = WRAPPERS[config["model_type"]].family if "language_model" in name else ""
        if not shape:  # a bound on what a layer of Gemma 4's towers reads or gives
            weights[name] = mx.array(-3.0 if name.endswith("min") else 3.0)
            continue
        values = seeded.random_tensor(name, drawn, family, 0).reshape(shape)
        weights[name] = mx.array(values, mx.float32)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "pt"})
    seeded.write_tokenizer(folder)
    return folder


def drawing() -> np.ndarray:
    """A red disc and a blue bar on a ramp of green: (3, SIDE, SIDE), from 0 to 1."""
    y, x = np.mgrid[:SIDE, :SIDE]
    disc, bar = (x - 11) ** 2 + (y - 12) ** 2 < 60, (abs(x - 25) < 4) & (y > 8)
    return np.stack([disc, (x + y) / (2 * SIDE), bar]).astype(np.float32)


def _image_inputs(kind: str) -> dict[str, np.ndarray]:
    """What the model's processor would make of the drawing."""
    pixels = drawing()
    grid = pixels.reshape(3, _PATCHES, PATCH, _PATCHES, PATCH)
    if kind.startswith("qwen"):  # by squares of four patches, each as two equal frames
        squares = grid.reshape(3, _PATCHES // 2, 2, PATCH, _PATCHES // 2, 2, PATCH)
        patches = squares.transpose(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3, 1, PATCH * PATCH)
        return dict(
            pixel_values=np.repeat(2 * patches - 1, 2, axis=2).reshape(_PATCHES**2, -1),
            image_grid_thw=np.array([[1, _PATCHES, _PATCHES]]),
        )
    if kind == "gemma4":
        rows, columns = np.divmod(np.arange(_PATCHES**2), _PATCHES)
        sound = np.sin(np.arange(16 * 128) ** 1.3)  # in float32, it would differ by processor
        return dict(
            pixel_values=grid.transpose(1, 3, 2, 4, 0).reshape(1, _PATCHES**2, -1),
            image_position_ids=np.stack([columns, rows], axis=-1)[None],
            input_features=sound.astype(np.float32).reshape(1, 16, -1),
            input_features_mask=np.ones((1, 16), bool),
        )
    values = (
        (2 * pixels - 1)[None, None] if kind in ("idefics3", "smolvlm") else 2 * pixels[None] - 1
    )
    sizes = dict(image_sizes=np.array([[SIDE, SIDE]])) if kind == "mistral3" else {}
    return dict(pixel_values=values) | sizes


def prompt(kind: str) -> dict[str, np.ndarray]:
    """Gemma 4's also has a sound."""
    before, after = np.split(np.random.default_rng(2).integers(4, 250, 28), [4])
    sound = [AUDIO] * 4 * (kind == "gemma4")
    tokens = [*before, START, *[IMAGE] * WRAPPERS[kind].image_tokens, END, *sound, *after]
    return dict(input_ids=np.array([tokens])) | _image_inputs(kind)


def log_probabilities(logits: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Of each next token, from logits of shape (length, vocabulary)."""
    rows = np.asarray(logits, np.float64)[:-1]
    return rows[np.arange(len(rows)), tokens[0, 1:]] - np.logaddexp.reduce(rows, axis=-1)
