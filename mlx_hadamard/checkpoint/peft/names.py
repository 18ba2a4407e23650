"""An adapter names tensors as transformers does in memory, which a checkpoint often does not."""

import re
from collections import defaultdict
from collections.abc import Iterable

from ...errors import InputError, some

# Applied to both names, these make them equal.
_SPELLINGS = [
    (r"^((model|language_model|text_model|transformer|gpt_neox|backbone)\.)+", ""),
    (r"^embed_out\.", "lm_head."),
    (r"^embeddings\.", "embed_tokens."),
    (r"^vision_tower\.vision_model\.", "vision_tower."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.router\.(layer\.)?weight$", ".mlp.gate.weight"),
    (r"\.mlp\.input_linear\.weight$", ".mlp.experts.gate_up_proj"),
    (r"\.mlp\.output_linear\.weight$", ".mlp.experts.down_proj"),
    (r"\.shared_experts\.", ".shared_expert."),
    (r"(\.experts\.\d+)\.w1\.", r"\1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", r"\1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", r"\1.up_proj."),
]


def _canonical(name: str) -> str:
    for pattern, replacement in _SPELLINGS:
        name = re.sub(pattern, replacement, name)
    return name


class StoredNames:
    def __init__(self, names: Iterable[str]) -> None:
        self._found: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._found[_canonical(name)].append(name)

    def __contains__(self, name: str) -> bool:
        return _canonical(name) in self._found

    def __getitem__(self, name: str) -> str:
        found = self._found.get(_canonical(name), [])
        if not found:
            raise InputError(f"it changes {name}, which the base lacks or has packed")
        if len(found) > 1:
            raise InputError(f"it changes {name}, which could be any of {some(found)}")
        return found[0]
