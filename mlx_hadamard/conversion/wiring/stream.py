"""Finds who reads and writes the residual stream, and proves that it can be rotated."""

from dataclasses import dataclass, replace

import numpy as np

from ...errors import some
from ...models.layers import EMBEDDINGS
from .folds import Gain
from .parts import commutes, gain_offset, is_matrix, is_reader, rows_of, width_of
from .probe import AS_HEAD, LOGITS, Change, Probe, factors, mixing


class Unrotatable(Exception):
    """Its text completes "The stream is not rotated, because"."""


@dataclass(frozen=True, kw_only=True)
class Stream:
    width: int
    embeddings: tuple[str, ...]
    writers: tuple[str, ...]
    norms: tuple[Gain, ...]  # each with the layers that read the stream through it
    readers: tuple[str, ...]  # without a gain between
    centred: bool = False  # the rotation must leave the all-ones vector in place, as for LayerNorm

    @property
    def all_readers(self) -> list[str]:
        return [*self.readers, *(path for each in self.norms for path in each.consumers)]

    @property
    def tied_norm(self) -> Gain | None:
        """The last norm, if an embedding reads it."""
        return next((x for x in self.norms if x.consumers[0].endswith(AS_HEAD)), None)


def _reading(probe: Probe, path: str, width: int) -> bool:
    own = path.removesuffix(AS_HEAD)
    linear = type(probe.parts.get(own)) in EMBEDDINGS if own != path else is_reader(probe, path)
    return linear and own not in probe.read_directly and width_of(probe, own) == width


def _connections(probe: Probe) -> Stream:
    tables = [call.path for call in probe.calls if type(probe.parts.get(call.path)) in EMBEDDINGS]
    if not tables:
        raise Unrotatable("it begins with no ordinary embedding")
    width = width_of(probe, tables[0])
    embeddings = {path for path in tables if width_of(probe, path) == width}
    taps = sorted(set().union(*(probe.consumers[path] for path in embeddings)))
    feeding = sorted(set().union(*(probe.sources[path] for path in taps)) - embeddings)
    if any(gain_offset(probe, path) is not None for path in feeding):
        raise Unrotatable("norms write to it, and no weight can absorb their gains")
    norms = tuple(
        Gain(path, tuple(sorted(probe.consumers[path])), width, offset)
        for path in taps
        if (offset := gain_offset(probe, path)) is not None and width_of(probe, path) == width
        if probe.consumers[path]
    )
    direct = tuple(path for path in taps if path not in {each.norm for each in norms})
    readers = [*direct, *(path for each in norms for path in each.consumers)]
    heads = [each for each in norms if any(path.endswith(AS_HEAD) for path in each.consumers)]
    odd = {path for path in readers if readers.count(path) > 1 or not _reading(probe, path, width)}
    odd |= embeddings & probe.read_directly
    odd |= {path for each in heads for path in each.consumers if len(each.consumers) > 1}
    odd |= {path for path in readers if path.endswith(AS_HEAD)} - {x + AS_HEAD for x in embeddings}
    if odd:
        raise Unrotatable(f"no weight can undo the rotation for {some(odd)}")
    writers = (path for path in feeding if is_matrix(probe, path) and rows_of(probe, path) == width)
    return Stream(
        width=width,
        embeddings=tuple(sorted(embeddings)),
        writers=tuple(writers),
        norms=norms,
        readers=direct,
    )


def _disproved(probe: Probe, stream: Stream) -> set[str]:
    mix, gain = mixing(stream.width, stream.centred), factors(stream.width)
    if wrong := {x.norm for x in stream.norms if not commutes(probe, x.norm, x.offset, mix)}:
        return wrong

    def plain(shift: float) -> Change:
        return lambda y: mix((y - shift * np.abs(gain)) / gain)

    outputs = dict.fromkeys((*stream.embeddings, *stream.writers), mix)
    inputs = dict.fromkeys((*stream.readers, *(each.norm for each in stream.norms)), mix)
    for each in stream.norms:
        outputs[each.norm] = plain("bias" in probe.parts[each.norm])
        inputs |= dict.fromkeys(each.consumers, outputs[each.norm])
    return probe.disproved(outputs, inputs, {*probe.first_calls, LOGITS})


def proven_stream(probe: Probe) -> Stream:
    stream = _connections(probe)
    weights = {path: probe.parts[path].get("weight") for path in probe.idle}
    if idle := [path for path, x in weights.items() if x is None or stream.width in x.shape[-2:]]:
        raise Unrotatable(f"a short trial does not show how it uses {some(idle)}")
    failures = []
    for candidate in stream, replace(stream, centred=True):
        failures.append(_disproved(probe, candidate))
        if not failures[-1]:
            return candidate
    fewest = min(failures, key=len)
    raise Unrotatable(f"in a trial, rotating it changed the input of {some(fewest)}")
