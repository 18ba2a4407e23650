"""Reads adapter_config.json, and refuses every kind of adapter that is not merged here."""

import re
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from ...errors import InputError, some
from ...validation import Record, parsed
from ..config import read_json
from ..files import ADAPTER_CONFIG, ADAPTER_WEIGHTS

MERGE_IT_YOURSELF = "Merge it with PEFT's merge_and_unload, and give the model that this saves."
_PICKLED = "adapter_model.bin"
# The others, such as PiSSA, OLoRA and LoftQ, also change the base's weights when they load.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
# PEFT names the switch of each variant so, which also catches those that it adds later.
_VARIANT = re.compile(r"use_.*|.*_config|layer_replication|alora_invocation_tokens")
_KNOWN_VARIANTS = {"use_rslora", "use_dora", "runtime_config"}
_KNOWN_VARIANTS |= {f"{init}_config" for init in ("eva", "loftq", "corda", "astra", "lora_ga")}


class Settings(Record):
    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool | None = None
    use_dora: bool | None = None
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] | None = None
    ensure_weight_tying: bool | None = None

    def rank(self, name: str) -> int:
        return _by_pattern(self.rank_pattern, name, self.r)

    def scale(self, name: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, name, self.lora_alpha), self.rank(name)
        return alpha / (rank**0.5 if self.use_rslora else rank)

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{end}") for end in self.target_parameters or ())

    def saves_whole(self, module: str) -> bool:
        return module.endswith(tuple(self.modules_to_save or ()))

    def trained_tokens(self, module: str) -> list[int]:
        indices = self.trainable_token_indices or []
        if isinstance(indices, list):
            return indices
        return next((tokens for end, tokens in indices.items() if module.endswith(end)), [])


def _by_pattern(patterns: dict[str, Any] | None, name: str, default: Any) -> Any:
    """As in PEFT, the first expression that matches the last parts of `name` counts."""
    for pattern, value in (patterns or {}).items():
        try:
            if re.match(rf"(.*\.)?({pattern})$", name):
                return value
        except re.error as error:
            raise InputError(f"its pattern {pattern!r} is no regular expression: {error}") from None
    return default


def has_adapter(folder: Path) -> bool:
    """`mlx_lm.lora` writes a config of the same name, whose adapter is used only on request."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return False
    weighted = any((folder / name).exists() for name in (ADAPTER_WEIGHTS, _PICKLED))
    return weighted or "peft_type" in read_json(folder / ADAPTER_CONFIG)


def _unmergeable(stated: dict[str, Any]) -> str | None:
    if (kind := stated.get("peft_type")) != "LORA":
        return f"peft_type {kind!r}"
    if (task := stated.get("task_type")) not in (None, "CAUSAL_LM"):
        return f"task_type {task!r}"
    if (init := stated.get("init_lora_weights")) not in _PLAIN_INITS:
        return f"init_lora_weights {init!r}"
    variants = {key for key, value in stated.items() if value and _VARIANT.fullmatch(key)}
    return some(variants - _KNOWN_VARIANTS) or None


def read_settings(folder: Path) -> Settings:
    stated = read_json(folder / ADAPTER_CONFIG)
    if setting := _unmergeable(stated):
        raise InputError(
            f"The adapter in {folder} has {setting}, which this package cannot merge. "
            f"{MERGE_IT_YOURSELF}"
        )
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(
            f"{folder} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}. Pickles such as {_PICKLED} "
            "are never opened: save the adapter again with PEFT. If the weights there hold the "
            f"adapter already, remove {ADAPTER_CONFIG}."
        )
    return parsed(Settings, stated, f"{folder / ADAPTER_CONFIG}: ")
