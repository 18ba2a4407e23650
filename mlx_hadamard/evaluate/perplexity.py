"""The `perplexity` function: from names and paths to a score."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from .. import kernels
from ..checkpoint.loading import Checkpoint, PathLike
from ..errors import InputError
from ..kvcache.installing import cache_bits
from ..models.settings import context_limit
from ..progress import Progress, silent
from ..ranks import Ranks
from ..text.documents import WIKITEXT2, read_dataset, read_file
from ..text.windows import bos_prefix, cut, tokenize
from .scoring import Score, score

DEFAULT_CONTEXT = 2048


def _context(asked: int | None, checkpoints: list[Checkpoint]) -> int:
    limits = [limit for each in checkpoints if (limit := context_limit(each.config))]
    if asked is None:
        return min([DEFAULT_CONTEXT, *limits])
    if asked < 2:
        raise InputError(f"The context must be at least 2 tokens, not {asked}.")
    if limits and asked > min(limits):
        raise InputError(f"The context {asked} is above the model's limit of {min(limits)} tokens.")
    return asked


def open_pair(
    model: PathLike, reference: PathLike | None, trust_remote_code: bool, gelu: str = "mlx"
) -> tuple[list[Checkpoint], TokenizerWrapper]:
    """The model and then its reference, if there is one, with the tokenizer that they share."""
    names = [model] if reference is None else [model, reference]
    checkpoints = [
        Checkpoint.open(name, trust_remote_code=trust_remote_code, gelu=gelu) for name in names
    ]
    tokenizer, *others = (checkpoint.tokenizer() for checkpoint in checkpoints)
    if any(other.get_vocab() != tokenizer.get_vocab() for other in others):
        raise InputError(
            f"{reference} has another vocabulary than {model}, so they cannot be compared. "
            "Give the model that it was made from."
        )
    return checkpoints, tokenizer


def read_windows(
    checkpoints: list[Checkpoint],
    tokenizer: TokenizerWrapper,
    *,
    text: PathLike | None,
    dataset: str | None = None,
    context: int | None,
    windows: int | None,
    bos: bool = True,
) -> np.ndarray:
    if text is not None and dataset is not None:
        raise InputError("Give a text file or a data set, not both.")
    if windows is not None and windows < 1:
        raise InputError(f"The number of windows must be at least 1, not {windows}.")
    length = _context(context, checkpoints)
    if text is None:
        documents = read_dataset(dataset or WIKITEXT2, "test", tokenizer)
    else:
        documents = read_file(text, tokenizer)
    return cut(
        tokenize(documents, tokenizer, windows and windows * length),
        length,
        bos_prefix(tokenizer) if bos else [],
    )[:windows]


def perplexity(
    model: PathLike,
    text: PathLike | None = None,
    *,
    dataset: str | None = None,
    context: int | None = None,
    windows: int | None = None,
    reference: PathLike | None = None,
    bos: bool = True,
    trust_remote_code: bool = False,
    gelu: str = "mlx",
    kv_bits: int | None = None,
    key_bits: int | None = None,
    value_bits: int | None = None,
    group: mx.distributed.Group | None = None,
    progress: Progress | None = None,
) -> Score:
    """Measure a model's perplexity, and its distance from a reference model.

    Args:
        model: A folder or a hub name.
        text: A text, JSON lines or Parquet file, which may be compressed, or a folder of them.
        dataset: Instead of `text`: "wikitext2", the default, or a data set on the hub.
        context: Tokens in each window. By default 2048, or the model's limit if that is lower.
        windows: Score only the first this many windows.
        reference: The original model. Adds its perplexity, the KL and the top-1 agreement.
        bos: Start each window with BOS, if the tokenizer adds one.
        trust_remote_code: Allow code from the checkpoints to run.
        gelu: "mpsgraph" runs a tanh GELU through Apple's MPSGraph instead of MLX.
        kv_bits: Read keys and values through a packed cache, as decoding does. The reference
            keeps a precise one.
        key_bits: For the keys, instead of `kv_bits`.
        value_bits: For the values, instead of `kv_bits`.
        group: Ranks that share the windows. Each makes this call, and gets the same score.
        progress: Called with a stage's name, its finished steps and its total steps.
    """
    bits = cache_bits(kv_bits, key_bits, value_bits)
    checkpoints, tokenizer = open_pair(model, reference, trust_remote_code, gelu)
    checkpoints[0] = replace(checkpoints[0], cache_bits=bits)
    rows = read_windows(
        checkpoints,
        tokenizer,
        text=text,
        dataset=dataset,
        context=context,
        windows=windows,
        bos=bos,
    )
    scored, *original = (checkpoint.model() for checkpoint in checkpoints)
    with kernels.recycling_buffers(320 << 20):
        return score(
            scored, rows, original[0] if original else None, progress or silent, Ranks(group)
        )
