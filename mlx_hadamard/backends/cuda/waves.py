"""Orders a megakernel's launches into waves, each of which waits only for the waves before it.

A wait costs microseconds, which is as long as most of a mixture's launches run.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import mlx.core as mx

from ...kernels.gpu import cuda
from ...kernels.gpu.jit import Launch


def _side_by_side(wave: Sequence[Launch]) -> Iterator[tuple[Launch, Launch]]:
    """A multiprocessor holds one thread group, so the products share them out by their bytes."""
    free = cuda.multiprocessors() - sum(x.groups for x in wave if not x.spread)
    total = sum(x.spread.work for x in wave if x.spread)
    for x in wave:
        yield x, x.on(free * x.spread.work // total) if x.spread and wave[1:] else x


def in_waves(
    launches: Sequence[Launch], same: Mapping[int, mx.array]
) -> list[list[tuple[Launch, Launch]]]:
    """Each launch, beside itself in the size that it has in its wave.

    A write to a cache in place is not seen here. Only later layers read it, which wait anyway.
    """
    ready: dict[int, int] = {}  # the first wave that can read each promised array
    waves = defaultdict(list)
    for launch in launches:
        wave = max(ready.get(id(same.get(id(x), x)), 0) for x in launch.inputs.values())
        ready |= dict.fromkeys(map(id, launch.promised), wave + 1)
        waves[wave].append(launch)
    return [list(_side_by_side(wave)) for _, wave in sorted(waves.items())]
