"""The public `load`."""

import mlx.nn as nn
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..cache.installing import cache_bits
from ..checkpoint.loading import Checkpoint, PathLike
from ..models.adapters import adapter_folder, apply_adapter
from ..models.settings import context_limit

_LIMIT = "_context_limit"


def adapted_model(checkpoint: Checkpoint, adapter_path: PathLike | None) -> nn.Module:
    if adapter_path is None:
        return checkpoint.model()
    folder, model = adapter_folder(adapter_path), checkpoint.model()
    apply_adapter(model, folder)
    return model


def load(
    model: PathLike,
    *,
    adapter_path: PathLike | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    gelu: str = "mlx",
    kv_bits: int | None = None,
    key_bits: int | None = None,
    value_bits: int | None = None,
) -> tuple[nn.Module, TokenizerWrapper]:
    """Load a model and its tokenizer, for `mlx_lm.generate`, `stream_generate` and the like.

    Args:
        model: A folder or a hub name: this package's output, or any MLX or Hugging Face model.
        adapter_path: The folder of an adapter that `mlx_lm.lora` trained on this model.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Allow code from the checkpoint to run. This package's output needs none.
        gelu: "mpsgraph" runs a tanh GELU through Apple's MPSGraph instead of MLX.
        kv_bits: 2, 3, 4 or 8: the model's `make_cache` then gives rotated, packed caches.
        key_bits: For the keys, instead of `kv_bits`.
        value_bits: For the values, instead of `kv_bits`.
    """
    bits = cache_bits(kv_bits, key_bits, value_bits)
    checkpoint = Checkpoint.open(
        model, revision=revision, trust_remote_code=trust_remote_code, gelu=gelu, cache_bits=bits
    )
    loaded = adapted_model(checkpoint, adapter_path)
    vars(loaded)[_LIMIT] = context_limit(checkpoint.config)
    return loaded, checkpoint.tokenizer()


def loaded_limit(model: nn.Module) -> int | None:
    """The context limit. Of a model that mlx-lm loaded, only some architectures keep it."""
    return vars(model).get(_LIMIT) or context_limit(
        getattr(getattr(model, "args", None), "__dict__", {})
    )
