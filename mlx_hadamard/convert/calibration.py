"""Calibration text: what the model samples itself, or what the user gives."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .. import kernels
from ..errors import InputError
from ..evaluate.documents import WIKITEXT2, read_dataset, read_file
from ..evaluate.windows import bos_prefix, cut, tokenize
from ..models.config import context_limit, text_config
from ..models.loading import PathLike
from ..progress import Progress
from .notes import Notes
from .recipe import EFFORTS, Recipe
from .source import Source

_FREE = -1  # a position that the model fills
_CACHE_BYTES = 4 << 30
_MOST_ROWS = 128


@dataclass(frozen=True)
class Calibration:
    """Windows of tokens, (windows, length). No held-out window is among the others."""

    windows: np.ndarray
    held_out: np.ndarray


def _user_turn_opening(tokenizer: TokenizerWrapper) -> list[int]:
    """The chat template up to the user's first word. From there the model plays both sides."""
    marker = "WRITTEN-BY-THE-MODEL"
    if not tokenizer.has_chat_template:
        return []
    text = tokenizer.apply_chat_template([{"role": "user", "content": marker}], tokenize=False)
    return tokenizer.encode(text.partition(marker)[0], add_special_tokens=False)


def _openings(source: Source, count: int, length: int, rng: np.random.Generator) -> np.ndarray:
    """Every other window opens a chat, if it can. The rest start at a random ordinary token."""
    tokenizer = source.tokenizer
    known = text_config(source.checkpoint.config).get("vocab_size", len(tokenizer))
    ordinary = np.setdiff1d(np.arange(min(tokenizer.vocab_size, known)), tokenizer.all_special_ids)
    chat, bos = _user_turn_opening(tokenizer)[: length // 2], bos_prefix(tokenizer)
    windows = np.full((count, length), _FREE, np.int32)
    for index, window in enumerate(windows):
        opening = chat if chat and index % 2 else [*bos, rng.choice(ordinary)]
        window[: len(opening)] = opening
    return windows


def _rows_at_once(model: nn.Module, length: int) -> int:
    cache = make_prompt_cache(model)
    model(mx.zeros((1, 1), mx.int32), cache=cache)
    per_row = sum(layer.nbytes for layer in cache) * -(-length // 256)  # caches grow by 256
    return int(np.clip(_CACHE_BYTES // max(per_row, 1), 1, _MOST_ROWS))


def _sample(source: Source, count: int, length: int, seed: int, progress: Progress) -> np.ndarray:
    rng = np.random.default_rng(seed)
    windows = _openings(source, count, length, rng)
    uniform = rng.random((count, length), np.float32)
    model = source.checkpoint.model()
    batches = np.array_split(np.arange(count), -(-count // _rows_at_once(model, length)))
    for index, rows in enumerate(batches):
        cache = make_prompt_cache(model)
        for at in range(1, length):
            logits = model(mx.array(windows[rows, at - 1 : at]), cache=cache)[:, -1]
            drawn = np.array(kernels.sample(logits, mx.array(uniform[rows, at])))
            windows[rows, at] = np.where(windows[rows, at] == _FREE, drawn, windows[rows, at])
            progress("Sampling text", index * (length - 1) + at, len(batches) * (length - 1))
    return windows


def _read(source: Source, text: PathLike, count: int, length: int, seed: int) -> np.ndarray:
    name, tokenizer = str(text), source.tokenizer
    on_hub = name == WIKITEXT2 or (name.count("/") == 1 and not Path(name).parent.exists())
    if on_hub and not Path(name).expanduser().exists():
        documents = read_dataset(name, "train", tokenizer)
    else:
        documents = read_file(text, tokenizer)
    tokens = tokenize(documents, tokenizer)
    if len(tokens) < 4:
        raise InputError(f"{name} is too short to calibrate on: it has {len(tokens)} tokens.")
    windows = cut(tokens, min(length, len(tokens) // 2), bos_prefix(tokenizer))
    return np.random.default_rng(seed).permutation(windows)[:count]


def calibrate(
    source: Source, text: PathLike | None, recipe: Recipe, notes: Notes, progress: Progress
) -> Calibration:
    effort, wanted = EFFORTS[recipe.effort], recipe.calibration_tokens
    length = min(effort.window, wanted, context_limit(source.checkpoint.config) or effort.window)
    count = -(-wanted // length) + effort.held_out
    if text is None:
        windows = _sample(source, count, length, recipe.seed, progress)
    else:
        windows = _read(source, text, count, length, recipe.seed)
    held = effort.held_out if len(windows) == count else min(effort.held_out, -(-len(windows) // 8))
    if windows[held:].size < wanted:
        notes.add(f"The text gives only {windows[held:].size} of {wanted} calibration tokens.")
    return Calibration(windows[held:], windows[:held])
