"""A model, with its draft if it has one: what `generate`, `chat` and `serve` all run."""

import math
from functools import cached_property

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .. import kernels
from ..cache.packed import RotatedKVCache
from ..cache.rewinding import Cache, leaves
from .batching import Batch, Decoder, Sequence, compute
from .drafting import Draft, Speculation, vocabulary_size
from .sampling import Sampler, Sampling

_CHUNK, _PACKED_CHUNK = 2048, 512  # tokens of prefill in one pass


def _dense(cache: Cache) -> bool:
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
        self.dense = _dense(layers) and (not draft or _dense(make_prompt_cache(draft.model)))
        self.chunk_size = _PACKED_CHUNK if self.packed else _CHUNK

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

    def start(self, prompt: list[int], sampling: Sampling, cache: Cache, held: int) -> Sequence:
        """`cache` holds the first `held` tokens of the prompt. If that is none, it is not used."""
        if not held:
            cache = make_prompt_cache(self.model)
            cache = cache + make_prompt_cache(self.draft.model) if self.draft else cache
        asked = math.inf if sampling.max_tokens == -1 else len(prompt) + sampling.max_tokens
        return Sequence(
            tokens=list(prompt),
            cache=cache,
            held=held,
            longest=min(asked, self.limit or math.inf),
            end_tokens=self._end_tokens,
            sampler=Sampler(sampling, self._spared),
            num_draft_tokens=sampling.num_draft_tokens,
        )

    def prefill(self, sequence: Sequence, until: int) -> None:
        """One chunk of the prompt, which ends at `until` or at a multiple of the chunk size."""
        start, cache = sequence.held, sequence.cache
        end = min(until, start - start % self.chunk_size + self.chunk_size)
        tokens = mx.array([sequence.tokens[start:end]])
        if draft := self.draft:
            if start < draft.limit:
                draft(tokens[:, : draft.limit - start], cache[-draft.layers :])
            cache = cache[: -draft.layers]
        self.model(tokens, cache=cache)
        compute(sequence.cache)
        mx.clear_cache()
        sequence.held = end

    def decoder(self, sequence: Sequence) -> Decoder:
        if self.draft:
            return Speculation(self.model, self.vocabulary_size, self.draft, sequence)
        return Batch(self.model, sequence)
