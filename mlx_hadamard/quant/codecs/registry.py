"""Finds the codec for a name, a scheme, a layer or a checkpoint's tensors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import infer_quant_config

from ...errors import InputError
from ...kernels import MLX_MODES, Matrix, Scheme, TrellisScheme
from ...model_file.trellis import Run, TrellisLayout
from ...model_file.trellis_layers import TrellisCoded
from . import minifloat
from .affine import Affine
from .minifloat import Minifloats
from .protocol import Codec, Tensors
from .trellis import Trellis

CODECS: dict[str, type[Codec]] = {
    "affine": Affine,
    "trellis": Trellis,
    **dict.fromkeys(minifloat.SCHEMES, Minifloats),
}


def _named(mode: Any) -> type[Codec]:
    if not isinstance(mode, str) or mode not in CODECS:
        raise InputError(
            f"There is no codec {mode!r}. The mode must be one of {', '.join(CODECS)}. "
            "If a checkpoint names it, upgrade mlx-hadamard."
        )
    return CODECS[mode]


def codec_of(scheme: Scheme) -> Codec:
    return _named(scheme.mode)(scheme)


def asked_scheme(mode: str, bits: int | None, group_size: int | None) -> Scheme:
    return _named(mode).asked(mode, bits, group_size)


def codec_name(scheme: Scheme) -> str:
    return scheme.mode


def describe(scheme: Scheme) -> str:
    groups = f", groups of {scheme.group_size}" * (scheme.mode in MLX_MODES)
    return f"{scheme.bits}-bit {scheme.mode}{groups}"


def scheme_from(fields: dict[str, Any]) -> Scheme:
    """The scheme whose fields have been through JSON."""
    if "layout" not in fields:
        return Scheme(**fields)
    layout = TrellisLayout(*fields["layout"])
    return TrellisScheme.of(layout._replace(runs=tuple(Run(*run) for run in layout.runs)))


def config_entries(schemes: dict[str, Scheme]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """How a config names each layer's codec: MLX's `quantization`, and the trellis records."""
    native = {path: scheme for path, scheme in schemes.items() if scheme.mode in MLX_MODES}
    quantization = {}
    for usual, _ in Counter(native.values()).most_common(1):
        quantization = asdict(usual) | {path: asdict(s) for path, s in native.items() if s != usual}
    layouts = {path: s.layout for path, s in schemes.items() if isinstance(s, TrellisScheme)}
    return quantization, [{"path": path, **layout._asdict()} for path, layout in layouts.items()]


def scheme_of(layer: nn.Module) -> Scheme | None:
    """None for a layer that is not packed."""
    if isinstance(layer, TrellisCoded):
        return TrellisScheme.of(layer.trellis)
    if "scales" not in layer or not hasattr(layer, "group_size"):
        return None
    return Scheme(layer.bits, layer.group_size, getattr(layer, "mode", "affine"))


def stored_scheme(
    path: str, layer: nn.Module, weights: Tensors, quantization: dict[str, Any]
) -> Scheme | None:
    """How a checkpoint has packed a layer that is still dense in the model, if it has.

    `quantization` is the config's entry. Its default is often wrong for single layers of MLX's
    checkpoints, and some have none, so the sizes come from the tensors' shapes.
    """
    if f"{path}.scales" not in weights or not hasattr(layer, "to_quantized"):
        return None
    if f"{path}.weight" not in weights:
        raise InputError(f"The checkpoint lacks the tensor {path}.weight.")
    own = quantization.get(path)
    mode = (own if isinstance(own, dict) else quantization).get("mode", "affine")
    if _named(mode) and mode not in MLX_MODES:
        raise InputError(f"{path} has the tensors of MLX's formats, but its mode is {mode}.")
    return Scheme(**infer_quant_config(path, layer, weights))


def packed_matrix(scheme: Scheme, tensors: Tensors, **others: Any) -> Matrix:
    """`tensors` may be a layer. `others` are the matrix's remaining fields."""
    parts = {name: tensors[name] for name in codec_of(scheme).parts}
    return Matrix(tensors["weight"], scheme=scheme, parts=parts, **others)


def stack(matrices: Sequence[Matrix]) -> Matrix | None:
    """One matrix with the rows of all in turn, if their formats allow that."""

    def layout(matrix: Matrix) -> object:
        dtypes = {name: x.dtype for name, x in matrix.tensors.items()}
        bias = None if matrix.bias is None else matrix.bias.dtype
        return matrix.mode, matrix.input_scheme, dtypes, bias

    first, scheme = matrices[0], matrices[0].scheme
    for matrix in matrices[1:]:
        if layout(matrix) != layout(first):
            return None
        if scheme and matrix.scheme and not (scheme := codec_of(scheme).stacked(matrix.scheme)):
            return None
    tensors = {name: mx.concatenate([m.tensors[name] for m in matrices]) for name in first.tensors}
    biases = [matrix.bias for matrix in matrices if matrix.bias is not None]
    return first.with_tensors(
        tensors, scheme=scheme, bias=mx.concatenate(biases) if biases else None
    )
