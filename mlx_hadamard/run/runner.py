"""A model, with its draft if it has one: what `generate`, `chat` and `serve` all run."""

import math
from functools import cached_property

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .. import kernels
from ..cache.installing import leaves
from ..cache.packed import RotatedKVCache
from .decoding import Batch, Cache, Decoder, Text, compute
from .drafting import Draft, Speculation, vocabulary_size
from .sampling import Sampler, Sampling

_RUN, _PACKED_RUN = 2048, 512  # the tokens of a prompt that are read in one pass


def _plain(cache: Cache) -> bool:
    return all(isinstance(layer, KVCache) for layer in leaves(cache))


class Runner:
    def __init__(
        self, model: nn.Module, tokenizer: TokenizerWrapper, limit: int | None, draft: Draft | None
    ) -> None:
        self.model, self.limit, self.draft = model, limit, draft
        self._end_tokens = frozenset(tokenizer.eos_token_ids)
        self._spared = {*tokenizer.encode("\n", add_special_tokens=False), *self._end_tokens}
        layers = list(leaves(make_prompt_cache(model)))
        self.packed = any(isinstance(layer, RotatedKVCache) for layer in layers)
        self.plain = _plain(layers) and (not draft or _plain(make_prompt_cache(draft.model)))
        self.run_length = _PACKED_RUN if self.packed else _RUN

    @cached_property
    def batches(self) -> bool:
        """Some caches cannot be merged, and some architectures take one position for all rows."""
        tokens = mx.zeros((2, 1), mx.int32)
        try:
            with kernels.reference_only():  # lazily
                self.model(tokens[:1], cache=(cache := make_prompt_cache(self.model)))
                self.model(tokens, cache=[layer.merge([layer, layer]) for layer in cache])
        except (AttributeError, TypeError, ValueError):
            return False
        return True

    @cached_property
    def vocabulary_size(self) -> int:
        return vocabulary_size(self.model)

    def start(self, prompt: list[int], sampling: Sampling, cache: Cache, held: int) -> Text:
        """`cache` holds the first `held` tokens of the prompt. If that is none, it is not used."""
        if not held:
            cache = make_prompt_cache(self.model)
            cache = cache + make_prompt_cache(self.draft.model) if self.draft else cache
        asked = math.inf if sampling.max_tokens == -1 else len(prompt) + sampling.max_tokens
        return Text(
            tokens=list(prompt),
            cache=cache,
            held=held,
            longest=min(asked, self.limit or math.inf),
            end_tokens=self._end_tokens,
            sampler=Sampler(sampling, self._spared),
            num_draft_tokens=sampling.num_draft_tokens,
        )

    def read(self, text: Text, until: int) -> None:
        """One run of the prompt, which ends at `until` or at a multiple of the run length."""
        start, cache = text.held, text.cache
        end = min(until, start - start % self.run_length + self.run_length)
        tokens = mx.array([text.tokens[start:end]])
        if draft := self.draft:
            if start < draft.limit:
                draft(tokens[:, : draft.limit - start], cache[-draft.layers :])
            cache = cache[: -draft.layers]
        self.model(tokens, cache=cache)
        compute(text.cache)
        mx.clear_cache()
        text.held = end

    def decoder(self, text: Text) -> Decoder:
        if self.draft:
            return Speculation(self.model, self.vocabulary_size, self.draft, text)
        return Batch(self.model, text)
