"""Opens the model to convert, and refuses one that cannot give a sound result."""

from dataclasses import dataclass

import mlx.core as mx
from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...checkpoint.building import dense_weights, parameter_count
from ...checkpoint.files import read_weights
from ...checkpoint.huggingface import fp8, packed
from ...checkpoint.huggingface.unsupported import check_settings
from ...checkpoint.loading import Checkpoint, PathLike
from ...errors import InputError
from ...kernels import Scheme
from ...models.acceleration import main_dtype
from ...quant.codecs.registry import scheme_of
from ..components.finding import Components, find_components
from ..notes import Notes
from ..wiring.folds import Fold
from .packed import mxfp4_experts
from .trace import Trace, trace


@dataclass(frozen=True)
class Source:
    name: str
    checkpoint: Checkpoint
    tokenizer: TokenizerWrapper
    dtype: mx.Dtype
    parameters: int  # of the language model
    precise: frozenset[str]  # tensors that come wider than the rest, such as decay rates
    layout: Trace
    components: Components
    mxfp4_experts: dict[str, Scheme]
    residual_rotation: mx.array | None = None  # what the stream is multiplied by, if it is fused
    rotated_inputs: frozenset[str] = frozenset()  # the layers that then read the stream
    folds: tuple[Fold, ...] = ()  # those that `fused` is to make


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


def open_source(
    model: PathLike,
    notes: Notes,
    *,
    revision: str | None = None,
    trusted: bool = False,
    text_only: bool = False,
) -> Source:
    checkpoint = Checkpoint.open(model, revision=revision, trust_remote_code=trusted)
    if "hadamard" in checkpoint.config["model_type"]:
        raise InputError(f"{model} is rotated already. Convert the model that it was made from.")
    if checkpoint.config.get("model_file"):
        raise InputError(f"{model} needs its own code to run. Give an architecture of mlx-lm.")
    plain = checkpoint.plain_model()
    check_settings(checkpoint.config)
    stored, from_fp8 = read_weights(checkpoint.folder), bool(checkpoint.fp8_names())
    widened = from_fp8 or checkpoint.adapter is not None
    dtype = fp8.dense_dtype(stored) if widened else main_dtype(plain)
    weights = dense_weights(plain, dtype)
    if from_fp8 or packed.packed_names(stored) or any(map(scheme_of, plain.modules())):
        notes.add("The source is quantized already, so its error adds to this conversion's.")
    components = find_components(checkpoint, weights, notes, text_only=text_only)
    parameters = parameter_count(plain)
    wider = {name: tensor for name, tensor in weights.items() if tensor.itemsize > dtype.size}
    # On a CPU, FP8 and merged matrices come as float32, which is no reason to store them so.
    precise = frozenset(name for name, x in wider.items() if not widened or x.ndim < 2)
    return Source(
        name=str(model),
        checkpoint=checkpoint,
        tokenizer=checkpoint.tokenizer(),
        dtype=dtype,
        parameters=parameters,
        precise=precise,
        layout=trace(plain),
        components=components,
        mxfp4_experts=mxfp4_experts(plain),
    )
