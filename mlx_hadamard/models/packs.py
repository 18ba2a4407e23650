"""mlx-lm's own Hadamard packs, as this package's rotated layers."""

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from ..portable import Rotated, RotatedTable

MODEL_TYPE = "prism_hadamard_qwen35"


def _adopted(packed: nn.Module, table: bool) -> nn.Module:
    rows, width = len(packed.weight), packed.scales.shape[1] * packed.group_size
    grid = {"group_size": packed.group_size, "bits": packed.bits}
    if table:
        layer = nn.QuantizedEmbedding(rows, width, **grid)
    else:
        layer = nn.QuantizedLinear(width, rows, bias=False, **grid)
    layer.weight, layer.scales, layer.biases = packed.weight, packed.scales, packed.biases
    if packed.block:
        kind = RotatedTable if table else Rotated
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
