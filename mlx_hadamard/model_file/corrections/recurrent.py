"""Corrections to recurrent layers, and to the hybrids that have them."""

import copy
from collections.abc import Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.cache import ArraysCache

from ..layers import extend
from ..stock import Config, language_kind, text_config

# By type, the class of the module whose state would take in the padding of a batch's prompts.
READS_PADDING = {
    **dict.fromkeys(("mamba", "falcon_mamba"), "MambaBlock"),
    "bailing_moe_linear": "LinearAttention",
    "falcon_h1": "FalconH1Mixer",
    "granitemoehybrid": "GraniteMoeHybridMamba2Mixer",
    "jamba": "JambaMambaMixer",
    "longcat_flash_ngram": "NgramEmbedding",
    "mamba2": "Mamba2Block",
    "nemotron_h": "NemotronHMamba2Mixer",
    "olmo_hybrid": "GatedDeltaNet",
    "plamo2": "Mamba",
    "recurrent_gemma": "RecurrentBlock",
    "rwkv7": "Rwkv7Layer",
}


def correct_hybrid_layers(model: nn.Module, config: Config) -> set[str]:
    """mlx-lm's Qwen3.5 knows only a fixed interval between the layers with full attention."""
    body, args = model.language_model.model, copy.copy(model.language_model.args)
    layer_types = text_config(config).get("layer_types") or ()
    linear = [layer_type == "linear_attention" for layer_type in layer_types]
    if not linear or (linear == [x.is_linear for x in body.layers] and body.fa_idx < len(linear)):
        return set()
    args.full_attention_interval = 2
    body.layers = [type(body.layers[0])(args, 0 if each else 1) for each in linear]
    body.ssm_idx, body.fa_idx = (linear.index(x) if x in linear else None for x in (True, False))
    return {"layer_types"}


def _set_epsilon(norms: Iterable[nn.Module], config: Config, key: str) -> set[str]:
    wrong = [norm for norm in norms if norm.eps != config.get(key, norm.eps)]
    for norm in wrong:
        norm.eps = config[key]
    return {key} if wrong else set()


def correct_griffin_norms(model: nn.Module, config: Config) -> set[str]:
    """mlx-lm's RecurrentGemma gives the config's epsilon only to the last norm."""
    norms = (x[name] for x in model.layers for name in ("temporal_pre_norm", "channel_pre_norm"))
    return _set_epsilon(norms, config, "rms_norm_eps")


def correct_mamba_norms(model: nn.Module, config: Config) -> set[str]:
    norms = model.backbone.norm_f, *(layer.norm for layer in model.layers)
    return _set_epsilon(norms, config, "layer_norm_epsilon")


class _NormedByGroup(nn.Module):
    def __call__(self, x: mx.array, gate: mx.array) -> mx.array:
        groups = mx.unflatten(x * nn.silu(gate), -1, (self.groups, -1))
        return mx.fast.rms_norm(groups, None, self.eps).flatten(-2) * self.weight


def correct_norm_groups(model: nn.Module, config: Config) -> set[str]:
    """Mamba 2 normalizes each group of heads by itself, and mlx-lm all of them together."""
    mixers = [module for module in model.modules() if "A_log" in module and module.n_groups > 1]
    for mixer in mixers:
        extend(mixer.norm, _NormedByGroup)
        mixer.norm.groups = mixer.n_groups
    return {"n_groups" if "n_groups" in config else "mamba_n_groups"} if mixers else set()


def _unpadded_spans(cache: ArraysCache, count: int) -> list[tuple[int, int]]:
    """Where each row's own tokens start and end among `count`. Empty if nothing is padded."""
    if cache.lengths is None and (cache.left_padding is None or count == 1):
        return []
    starts: Any = [0] * cache.batch_size if cache.left_padding is None else cache.left_padding
    ends: Any = [count] * cache.batch_size if cache.lengths is None else cache.lengths
    spans: Any = mx.clip(mx.array([mx.array(starts), mx.array(ends)]).T, 0, count).tolist()
    return [] if cache.lengths is None and not any(start for start, _ in spans) else spans


class _SkipsPadding(nn.Module):
    """Mixin for a recurrent module. It reads the rows of a padded prefill one at a time."""

    def _row(self, row: int, span: slice, own: ArraysCache, args: Any, kwargs: Any) -> Any:
        def cut(x: Any) -> Any:
            if not isinstance(x, mx.array):
                return own if isinstance(x, ArraysCache) else x
            if x.dtype == mx.bool_:  # the mask of the padding
                return None
            return x[row : row + 1, span] if x.ndim > 1 else x[row : row + 1]

        return super().__call__(*map(cut, args), **{name: cut(x) for name, x in kwargs.items()})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, ArraysCache)), None)
        count = next(x for x in (*args, *kwargs.values()) if isinstance(x, mx.array)).shape[1]
        if cache is None or not (spans := _unpadded_spans(cache, count)):
            return super().__call__(*args, **kwargs)
        states, results = [], []
        for row, (start, end) in enumerate(spans):
            own = ArraysCache(len(cache.cache))
            own.cache = [None if x is None else x[row : row + 1] for x in cache.cache]
            states.append(own)
            if start >= end:  # all padding: any result will do, and the state must stay
                own, start, end = copy.deepcopy(own), 0, 1
            result = self._row(row, slice(start, end), own, args, kwargs)
            widths = [(0, 0), (start, count - end)]
            results.append(
                tree_map(lambda y, w=widths: mx.pad(y, w + [(0, 0)] * (y.ndim - 2)), result)
            )
        cache.cache = ArraysCache.merge(states).cache
        cache.advance(count)
        return tree_map(lambda *rows: mx.concatenate(list(rows)), *results)


def correct_padding(model: nn.Module, config: Config) -> set[str]:
    name = READS_PADDING[language_kind(config)]
    for module in model.modules():
        if type(module).__name__ == name:
            extend(module, _SkipsPadding)
    return {"batches"}
