"""Decides whether the head is the embedding. As in transformers, the tensors outrank the flag."""

import re
from collections.abc import Collection
from pathlib import Path

from ...model_file.corrections.heads import ALWAYS_TIED
from ...model_file.stock import language_kind
from ...models.settings import Config, base_config, text_config
from ..headers import same_tensor, stored_tensors
from .classes import default_config, language_class

FLAG = "tie_word_embeddings"
_HEAD = re.compile(r"((model|language_model)\.)*(lm_head|embed_out)\.weight")
_EMBEDDING = re.compile(
    r"((model|language_model|text_model|transformer|gpt_neox|backbone)\.)*"
    r"(embed_tokens|embed_in|embeddings|wte)\.weight"
)


def head_and_embedding(names: Collection[str]) -> tuple[str | None, str | None]:
    head, embedding = (next(filter(form.fullmatch, names), None) for form in (_HEAD, _EMBEDDING))
    return head, embedding


def _flagged_as_tied(config: Config) -> bool:
    """At either level of a wrapper, since published models state it at one or the other."""
    flags = [config.get(FLAG), text_config(config).get(FLAG)]
    if flags[0] is None and (language := language_class(config)):
        kinds = config["model_type"], language.model_type
        defaults = [getattr(default_config(kind), FLAG, False) for kind in kinds]
        flags = [defaults[0], defaults[1] if flags[1] is None else flags[1]]
    return any(flags)


def with_setting(config: Config, key: str, value: object) -> Config:
    """At both levels of a wrapper, since runtimes read one or the other."""
    if not config.get("text_config"):
        return config | {key: value}
    return config | {key: value, "text_config": config["text_config"] | {key: value}}


def with_true_tie(config: Config, files: list[Path]) -> Config:
    """The config with a flag at each level that agrees with the tensors in `files`."""
    stored, tied = stored_tensors(files), _flagged_as_tied(base_config(config))
    head, embedding = head_and_embedding(stored)
    if head and embedding:
        alone = sum(name.startswith(head.removesuffix("weight")) for name in stored) == 1
        tied = tied and alone and same_tensor(stored[head], stored[embedding])
    elif head:  # a tied pair may be stored under the head's name
        tied = tied and language_class(base_config(config)) is not None
    elif language_kind(base_config(config)) in ALWAYS_TIED:
        tied = True
    elif not tied:
        return config
    return with_setting(config, FLAG, tied)
