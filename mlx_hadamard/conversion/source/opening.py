"""Opens the model to convert, and refuses one that cannot give a sound result."""

import re
from dataclasses import dataclass

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...checkpoint.building import Weights, dense_weights, parameter_count
from ...checkpoint.files import read_weights
from ...checkpoint.huggingface import fp8
from ...checkpoint.huggingface.doubts import doubts_about
from ...checkpoint.loading import Checkpoint, PathLike
from ...errors import InputError, some
from ...models.acceleration import main_dtype
from ...quant.codecs.registry import scheme_of
from ..notes import Notes
from .survey import Survey, survey

_OTHER_PARTS = re.compile(r"vision|visual|audio|multi_modal|mm_projector|^mtp$")


@dataclass(frozen=True)
class Source:
    name: str
    checkpoint: Checkpoint
    tokenizer: TokenizerWrapper
    dtype: mx.Dtype
    parameters: int
    precise: frozenset[str]  # tensors that come wider than the rest, such as decay rates
    layout: Survey


def _finite(tensor: mx.array) -> bool:
    """By its extremes: asking each value would take three more bytes for each."""
    mx.eval(tensor)  # before the GPU, which must not wait for the disk
    return not tensor.size or bool(mx.isfinite(mx.maximum(tensor.max(), -tensor.min())))


def refuse_non_finite(source: Source) -> None:
    weights = dense_weights(source.checkpoint.plain_model(), source.dtype)
    while weights:
        name, tensor = weights.popitem()  # so that each is freed once it has been read
        if mx.issubdtype(tensor.dtype, mx.floating) and not _finite(tensor):
            raise InputError(f"The tensor {name} holds NaN or infinity. The source is damaged.")


def _other_parts(names: Weights) -> set[str]:
    parts = ([part for part in name.split(".") if _OTHER_PARTS.search(part)] for name in names)
    return {found[0] for found in parts if found}


def open_source(
    model: PathLike, notes: Notes, *, revision: str | None = None, trusted: bool = False
) -> Source:
    checkpoint = Checkpoint.open(model, revision=revision, trust_remote_code=trusted)
    if "hadamard" in checkpoint.config["model_type"]:
        raise InputError(f"{model} is rotated already. Convert the model that it was made from.")
    if checkpoint.config.get("model_file"):
        raise InputError(f"{model} needs its own code to run. Give an architecture of mlx-lm.")
    plain = checkpoint.plain_model()
    stored, from_fp8 = read_weights(checkpoint.folder), bool(checkpoint.fp8_names())
    dtype = fp8.dense_dtype(stored) if from_fp8 else main_dtype(plain)
    weights = dense_weights(plain, dtype)
    if from_fp8 or any(map(scheme_of, plain.modules())):
        notes.add("The source is quantized already, so its error adds to this conversion's.")
    if dropped := _other_parts(stored) - _other_parts(weights):
        notes.add(f"Only the language model is converted. Dropped: {some(dropped, 8)}.")
    for doubt in doubts_about(checkpoint.config):
        notes.add(doubt)
    parameters = parameter_count(plain)
    wider = {name: tensor for name, tensor in weights.items() if tensor.itemsize > dtype.size}
    # On a CPU, FP8 unpacks to float32, which is no reason to store it so.
    precise = frozenset(name for name, x in wider.items() if not from_fp8 or x.ndim < 2)
    return Source(
        name=str(model),
        checkpoint=checkpoint,
        tokenizer=checkpoint.tokenizer(),
        dtype=dtype,
        parameters=parameters,
        precise=precise,
        layout=survey(plain),
    )
