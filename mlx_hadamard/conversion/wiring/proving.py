"""Proposes every fold that the shapes allow, and keeps the best that holds for each layer."""

import itertools
from collections.abc import Callable, Iterator

from ...models.layers import LINEARS
from ...models.settings import Config
from .folds import Channels, Fold, Gain, Values
from .parts import gain_offset, is_matrix, is_reader, rows_of, width_of
from .probe import Probe

StageOf = Callable[[str], str]


def _gains(probe: Probe, stage_of: StageOf) -> Iterator[Fold]:
    for norm in probe.parts:
        readers = sorted(probe.consumers[norm])
        if not readers or probe.parts[norm].get("weight") is None:
            continue
        width = width_of(probe, norm)
        if probe.parts[norm].weight.ndim == 1 and all(
            stage_of(path) == stage_of(norm)
            and is_reader(probe, path)
            and width_of(probe, path) == width
            for path in readers
        ):
            offset = gain_offset(probe, norm)
            yield from () if offset is None else [Gain(norm, tuple(readers), width, offset)]


def _channels(probe: Probe, stage_of: StageOf) -> Iterator[Fold]:
    for down in (path for path in probe.parts if is_matrix(probe, path)):
        width = width_of(probe, down)
        inputs = [
            path
            for path in sorted(probe.sources[down])
            if is_matrix(probe, path) and probe.consumers[path] == {down}
            if stage_of(path) == stage_of(down) and rows_of(probe, path) in (width, 2 * width)
        ]
        if 0 < len(inputs) <= 2:
            for order in itertools.permutations(inputs):
                yield Channels(order, (down,), width, linear_in_last=True)
            yield Channels(tuple(inputs), (down,), width, linear_in_last=False)


def _head_sizes(settings: Config, width: int) -> set[int]:
    """Those that the config suggests for an attention whose output is `width` wide."""
    stated = {key: x for key, x in settings.items() if isinstance(x, int) and x > 1}
    sizes = {x for key, x in stated.items() if key.endswith(("head_dim", "kv_channels"))}
    counts = (stated.get(key) for key in ("num_attention_heads", "n_head", "n_heads"))
    sizes |= {width // count for count in counts if count}
    return {size for size in sizes if size and width % size == 0}


def _values(probe: Probe, stage_of: StageOf, settings: Config) -> Iterator[Fold]:
    for path in probe.first_calls:  # from last to first, so the values come before the queries
        outputs = tuple(sorted(probe.consumers[path]))
        stages = [stage_of(each) for each in outputs]
        if (
            not all(is_matrix(probe, each, LINEARS) for each in (path, *outputs))
            or len({probe.parts[each].weight.shape for each in outputs}) != 1
            or len(set(stages)) < len(stages)
            or stage_of(path) not in stages
        ):
            continue
        rows, width = rows_of(probe, path), width_of(probe, outputs[0])
        ways = [(True, True), (True, False), (False, True)] if len(stages) == 1 else [(True, False)]
        # Alone, they are all its rows. Or the queries and as many keys are in it too.
        count = rows if rows <= width else (rows - width) // 2
        layouts = (False, True) if rows == 3 * width else (False,)
        for (rotates, scales), size, interleaved in itertools.product(
            ways, sorted(_head_sizes(settings, width), reverse=True), layouts
        ):
            if count and count % size == 0 and width % count == 0:
                yield Values(
                    path=path,
                    consumers=outputs,
                    heads=count // size,
                    size=size,
                    interleaved=interleaved,
                    rotatable=rotates,
                    scalable=scales,
                )


def _unseen_reader(probe: Probe, fold: Fold, stage_of: StageOf) -> bool:
    """A part that the trial never calls may read the same input on a longer text."""
    width, stage = width_of(probe, fold.consumers[0]), stage_of(fold.consumers[0])
    near = (probe.parts[path].get("weight") for path in probe.idle if stage_of(path) == stage)
    return any(weight is None or weight.shape[-1] == width for weight in near)


def proven_folds(probe: Probe, settings: Config, stage_of: StageOf) -> list[Fold]:
    """Folds with no consumer in common cannot disturb one another, so they share a trial."""
    proposed = *_gains(probe, stage_of), *_channels(probe, stage_of)
    proposed += tuple(_values(probe, stage_of, settings))
    waiting = [fold for fold in proposed if not _unseen_reader(probe, fold, stage_of)]
    proven: list[Fold] = []
    while waiting:
        tried, later, watched = [], [], set[str]()
        for fold in waiting:
            if watched.isdisjoint(fold.consumers):
                tried.append(fold)
                watched.update(fold.consumers)
            else:
                later.append(fold)
        trials = [fold.trial() for fold in tried]
        outputs, inputs = ({k: x for t in trials for k, x in t[side].items()} for side in (0, 1))
        wrong = probe.disproved(outputs, inputs, watched)
        proven += [fold for fold in tried if wrong.isdisjoint(fold.consumers)]
        taken = {path for fold in proven for path in fold.consumers}
        waiting = [fold for fold in later if taken.isdisjoint(fold.consumers)]
    return proven
