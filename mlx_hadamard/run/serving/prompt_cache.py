"""Keeps the caches of recent texts, so that a prompt which starts like one skips that part.

| Cache | What a later prompt can start from |
|---|---|
| Plain | any place: it is trimmed back |
| Sliding window, recurrent | only its end, so copies are kept at places where prompts may part |
| Packed | only the end of a whole run, or of the very same prompt |

A packed cache's values depend on where the passes over the prompt began. Its rule gives every
prompt the same passes, so an answer does not depend on what was asked before.
"""

import copy
from dataclasses import dataclass

from mlx_lm.models.cache import trim_prompt_cache

from ..decoding import Cache, Text, compute, shared_length, trimmable
from ..runner import Runner

_MOST_ENTRIES = 32
_TAIL = 16  # tokens. The next turn may spell the opening of the answer in another way
_WORTH_A_COPY = 64  # tokens


@dataclass(frozen=True, eq=False)
class _Entry:
    tokens: list[int]
    cache: Cache
    nbytes: int


class PromptCache:
    def __init__(self, runner: Runner, most_bytes: int) -> None:
        self._runner, self._most_bytes = runner, most_bytes
        self._entries: list[_Entry] = []  # the least recently used first

    def _usable(self, entry: _Entry, prompt: list[int]) -> int:
        shared = min(shared_length(entry.tokens, prompt), len(prompt) - 1)
        whole = shared == len(entry.tokens)
        if self._runner.packed:
            aligned = shared % self._runner.run_length == 0 or shared == len(prompt) - 1
            return shared if whole and aligned else 0
        return shared if whole or trimmable(entry.cache) else 0

    def fetch(self, prompt: list[int]) -> tuple[Cache, int]:
        """A cache, and how many of the prompt's tokens it holds. That is never all of them."""
        usable = {entry: self._usable(entry, prompt) for entry in self._entries}
        if not (held := max(usable.values(), default=0)):
            return [], 0
        entry = max(usable, key=usable.__getitem__)
        if 2 * held >= len(entry.tokens):  # sharing a template's first words is no use of it
            self._entries.remove(entry)
            self._entries.append(entry)
        cache = copy.deepcopy(entry.cache)
        if held < len(entry.tokens):
            trim_prompt_cache(cache, len(entry.tokens) - held)
        return cache, held

    def places(self, text: Text, upcoming: list[int]) -> list[int]:
        """Where to `keep` a copy while the prompt is read. `upcoming` is the next in line."""
        runner, end = self._runner, len(text.tokens) - 1
        places = {min(shared_length(text.tokens, upcoming), end)}
        if not runner.plain:
            parting = (shared_length(text.tokens, entry.tokens) for entry in self._entries)
            places |= {min(max(parting, default=0), end - _TAIL), end - _TAIL}
        if runner.packed:
            places = {place - place % runner.run_length for place in places} | {end}
        return sorted(place for place in places if place >= text.held + _WORTH_A_COPY)

    def keep(self, text: Text) -> None:
        tokens, nbytes = text.tokens[: text.held], sum(layer.nbytes for layer in text.cache)
        if not tokens or nbytes > self._most_bytes:
            return
        compute(text.cache)
        covers = self._runner.plain
        self._entries = [
            entry
            for entry in self._entries
            if entry.tokens != (tokens[: len(entry.tokens)] if covers else tokens)
        ]
        self._entries.append(_Entry(tokens, copy.deepcopy(text.cache), nbytes))
        while len(self._entries) > _MOST_ENTRIES or self.nbytes > self._most_bytes:
            del self._entries[0]

    def keep_answered(self, text: Text) -> None:
        if not self._runner.packed:
            self.keep(text)

    def clear(self) -> None:
        self._entries = []

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)
