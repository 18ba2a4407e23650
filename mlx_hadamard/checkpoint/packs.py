"""mlx-lm's own Hadamard packs, as this package's rotated layers."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from ..model_file.layers import Rotated, RotatedEmbedding
from ..models.layers import matrix_of

PACK_TYPE = "prism_hadamard_qwen35"


def _adopted(packed: nn.Module, embedding: bool) -> nn.Module:
    matrix = matrix_of(packed)
    rows, width = matrix.shape
    scheme = {"group_size": packed.group_size, "bits": packed.bits}
    if embedding:
        layer = nn.QuantizedEmbedding(rows, width, **scheme)
    else:
        layer = nn.QuantizedLinear(width, rows, bias=False, **scheme)
    layer.update(matrix.tensors)
    if packed.block:
        kind = RotatedEmbedding if embedding else Rotated
        kind.attach(layer, packed.block, signs=packed.signs, input_scales=mx.ones((width,)))
    return layer.eval()


def adopt_pack(model: nn.Module) -> None:
    """A pack's transform is this package's with input scales of 1, so the kernels apply."""
    modules = dict(model.language_model.named_modules())
    layers = [
        (record["path"], _adopted(modules[record["path"]], record["embedding"]))
        for record in model.args.modules
    ]
    model.language_model.update_modules(tree_unflatten(layers))
