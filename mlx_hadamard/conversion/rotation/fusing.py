"""`--rotation fused`, first half: the source with its residual stream rotated inside the weights.

This needs no data, so calibration then runs on the rotated model, and sees its real inputs.
The new weights are lazy: each is computed when its decoder layer is reached.

Where the stream cannot be rotated, the source stays as it is, and only the second half applies.

From "QuaRot" (Ashkboos et al., 2024).
"""

from dataclasses import dataclass, replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ...checkpoint.building import Weights, dense_weights, empty_model
from ...checkpoint.loading import Checkpoint
from ...errors import InputError, some
from ...kernels.reference import exact_matmul
from ...models.families import family_of
from ...models.family import Family
from ...models.settings import Config
from ...rotate.residual import even_groups, groups_of_similar_gain, mixing_matrix
from ..components.finding import stored_extras
from ..components.tensors import projector_tensors
from ..notes import Notes
from ..recipe import Target
from ..source.opening import Source
from ..source.packed import kept_experts
from ..source.trace import trace


@dataclass(frozen=True)
class _Wiring:
    """Who reads and writes the residual stream, by full path."""

    readers: dict[str, list[str]]  # by the norm that they read
    writers: list[str]
    embeddings: list[str]
    final_norm: str
    head: str | None  # None if it is tied


def _left_out(kind: str, family: Family | None) -> str:
    if family is None:
        return (
            f"Nothing is rotated, because this package has no description of how {kind} is wired. "
            "Input scales are folded into the RMS norms that only linear layers read, and the "
            "channels of gated MLPs are sorted. --rotation online comes closer to the source."
        )
    return (
        f"The residual stream is not rotated: {kind} has norms after its sub-layers, whose gains "
        "no weight can absorb. Input scales, the order of the MLP's channels and the rotation of "
        "the value heads are folded in. --rotation online comes closer to the source."
    )


def _check_projectors(source: Source) -> None:
    """Images enter the residual stream too, so the layers that give them must be rotated."""
    if not source.components.towers:
        return
    stored, names = stored_extras(source.checkpoint), projector_tensors(source)
    widths = {stored[source.components.towers[name]].shape[0] for name in names}
    if widths != {source.layout.width}:
        raise InputError(
            "--rotation fused must rotate the projector that writes images into the residual "
            f"stream, and finds none of width {source.layout.width} among "
            f"{some({name.partition('.')[0] for name in source.components.towers})}. "
            "Use --rotation online or none, or pass --text-only."
        )


def _wiring(model: nn.Module, family: Family) -> _Wiring:
    modules = dict(model.named_modules())
    paths = {id(module): path for path, module in modules.items()}
    readers: dict[str, list[str]] = {}
    writers = []
    for layer in model.layers:
        for sublayer in family.sublayers(layer):
            parent = f"{paths[id(layer)]}.{sublayer.module}"
            inputs = [f"{parent}.{name}" for name in sublayer.inputs]
            readers.setdefault(f"{paths[id(layer)]}.{sublayer.norm}", []).extend(inputs)
            writers += [f"{parent}.{sublayer.output}"] if sublayer.output else []
    inside = tuple(f"{paths[id(layer)]}." for layer in model.layers)
    outer = {path.rpartition(".")[2]: path for path in modules if not path.startswith(inside)}
    embeddings = [outer[name] for name in family.embeddings]
    return _Wiring(
        readers=readers,
        writers=writers,
        embeddings=embeddings,
        final_norm=outer[family.final_norm],
        head=outer.get(family.head),
    )


def _fold_norm(weights: Weights, norm: str, readers: list[str], q: mx.array) -> None:
    """Move the norm's gain and shift into its readers, and rotate their input."""
    gain, shift = weights[f"{norm}.weight"].astype(mx.float32), weights.get(f"{norm}.bias")
    weights[f"{norm}.weight"] = mx.ones_like(gain)
    if shift is not None and all(f"{path}.bias" in weights for path in readers):
        for path in readers:
            moved = (weights[f"{path}.weight"] * shift.astype(mx.float32)).sum(axis=-1)
            weights[f"{path}.bias"] = weights[f"{path}.bias"] + moved
        weights[f"{norm}.bias"] = mx.zeros_like(gain)
    elif shift is not None:
        if mx.any((gain == 0) & (shift != 0)):
            raise InputError(
                f"{norm} has a shift where its gain is 0, and no bias after it can take that "
                "over. Use --rotation online or none."
            )
        weights[f"{norm}.bias"] = exact_matmul(mx.where(gain == 0, 0, shift / gain), q)
    for path in readers:
        weights[f"{path}.weight"] = exact_matmul(weights[f"{path}.weight"] * gain, q)


def _fuse(weights: Weights, wiring: _Wiring, q: mx.array, kept_gain: mx.array | None) -> None:
    """`kept_gain` is the part of the final gain that commutes with `q`, if the head is tied."""
    for norm, readers in wiring.readers.items():
        _fold_norm(weights, norm, readers, q)
    for path in wiring.writers:
        columns = weights[f"{path}.weight"].swapaxes(-1, -2)
        weights[f"{path}.weight"] = exact_matmul(columns, q).swapaxes(-1, -2)
    rows = [f"{path}.bias" for path in wiring.writers if f"{path}.bias" in weights]
    for name in rows + [f"{path}.weight" for path in wiring.embeddings[kept_gain is not None :]]:
        weights[name] = exact_matmul(weights[name], q)
    gain = f"{wiring.final_norm}.weight"
    if kept_gain is not None:
        weights[gain] = mx.where(kept_gain == 0, 1, weights[gain] / kept_gain)
    _fold_norm(weights, wiring.final_norm, [wiring.head or wiring.embeddings[0]], q)
    if kept_gain is not None:
        weights[gain] = kept_gain


@dataclass(frozen=True)
class _Fused(Checkpoint):
    """A checkpoint that exists only as a recipe for its weights."""

    original: Checkpoint | None = None
    q: mx.array | None = None
    kept_gain: mx.array | None = None

    def tensors(self) -> Weights:
        """The original's, with its adapter merged. The towers come from these."""
        assert self.original is not None
        return self.original.tensors()

    def plain_model(self) -> nn.Module:
        assert self.original is not None and self.q is not None
        weights, model = (
            dense_weights(self.original.plain_model(), mx.float32),
            empty_model(self.config),
        )
        family = family_of(self.config)
        assert family is not None
        wiring = _wiring(model, family)
        if wiring.head is not None:
            weights.setdefault(f"{wiring.head}.weight", weights[f"{wiring.embeddings[0]}.weight"])
        _fuse(weights, wiring, self.q, self.kept_gain)
        return model.load_weights(list(weights.items())).eval()


def _untied(config: Config) -> Config:
    inner = {"text_config": _untied(config["text_config"])} if "text_config" in config else {}
    return config | inner | {"tie_word_embeddings": False}


def fuse_residual(source: Source, target: Target, notes: Notes) -> Source:
    config, model = source.checkpoint.config, source.checkpoint.plain_model()
    family = family_of(config)
    if family is None or family.has_post_norms:
        notes.add(_left_out(config["model_type"], family))
        return source
    if kept_experts(source.mxfp4_experts, target):
        notes.add(
            "The residual stream is not rotated, because the experts would then have to be rounded "
            "a second time. Input scales and the value heads' rotation are folded into the rest."
        )
        return source
    _check_projectors(source)
    wiring = _wiring(model, family)
    known = {*wiring.writers, *wiring.embeddings, wiring.head}.union(*wiring.readers.values())
    if unknown := source.layout.shapes.keys() - known:
        raise InputError(
            f"--rotation fused does not know how these layers are wired: {some(unknown)}. "
            "Use --rotation online or none."
        )
    norm = dict(model.named_modules())[wiring.final_norm]
    gain = np.array(norm.weight.astype(mx.float32))
    groups, kept_gain = even_groups(np.arange(len(gain))), None
    if wiring.head is None and target.scheme is None and family.can_untie:
        config = _untied(config)
        extra = dense_weights(model, source.dtype)[f"{wiring.embeddings[0]}.weight"].size
        notes.add(
            f"The embedding is untied from the head, which adds {extra / source.parameters:.0%} "
            "to the size. A quantized conversion keeps it tied."
        )
    elif wiring.head is None:
        # What the groups' gains still differ by goes into the embedding. The head stays exact, and
        # the embedding is off by much less than rounding will move it.
        groups = groups_of_similar_gain(gain, 2.0**-target.scheme.bits if target.scheme else 0)
        for group in groups:
            gain[group] = np.median(gain[group])
        kept_gain = mx.array(gain).astype(target.dtype or source.dtype).astype(mx.float32)
    q = mx.array(mixing_matrix(groups, isinstance(norm, nn.LayerNorm), target.seed), mx.float32)
    old = source.checkpoint
    fused = _Fused(old.folder, config, wrapper=old.wrapper, original=old, q=q, kept_gain=kept_gain)
    if source.components.mtp:
        notes.add(
            "The heads for multi-token prediction are dropped, because they read the residual "
            "stream as it was before its rotation. --rotation online or none keeps them."
        )
    return replace(
        source,
        checkpoint=fused,
        layout=trace(fused.plain_model()),
        components=replace(source.components, mtp=()),
        residual_rotation=q,
    )
