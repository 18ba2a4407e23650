"""Runs the code that joins a model's layers, without the layers.

A *part* is a module with weights and without children: a linear layer, a norm, a router. Each is
replaced by random outputs, and what it is given is recorded. A fold changes some parts' outputs and
counts on a matching change in other parts' inputs, so a second run shows whether it holds.

No weight is read, and what holds for random values holds for the model's own. So a trial costs
the same at any size, and an error is not hidden or amplified by the layers after it.
"""

import contextlib
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map, tree_map_with_path

from ...checkpoint.building import empty_model
from ...models.hooks import Hook, hooked
from ...models.layers import EMBEDDINGS
from ...models.settings import Config

Change = Callable[[np.ndarray], np.ndarray]  # of the last axis
Changes = Mapping[str, Change]

# These two stand where a part's path does. The second follows that of an embedding.
LOGITS, AS_HEAD = "the logits", " as the head"
_TOKENS = 4
_MAGNITUDES = (1.0, 1e4)  # only large values meet a clamp
_TOLERANCE = 1e-4


class Call(NamedTuple):
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def inputs(self) -> list[mx.array]:
        return arrays_in([self.args, self.kwargs])


def arrays_in(tree: Any) -> list[mx.array]:
    return [x for _, x in tree_flatten([tree]) if isinstance(x, mx.array)]


def as_numpy(x: mx.array) -> np.ndarray:
    return np.array(x.astype(mx.float32)).astype(np.float64)


def agree(found: np.ndarray, wanted: np.ndarray) -> bool:
    if found.shape != wanted.shape:
        return False
    return bool(np.linalg.norm(found - wanted) <= _TOLERANCE * np.linalg.norm(wanted))


def mixing(width: int, centred: bool = False) -> Change:
    """A dense rotation. If `centred`, it leaves the all-ones vector in place."""
    before, between = np.random.default_rng(width).choice([-1.0, 1.0], (2, width))
    between[0] = 1

    def hartley(x: np.ndarray) -> np.ndarray:
        spectrum = np.fft.fft(x, norm="ortho")
        return spectrum.real - spectrum.imag

    return lambda x: hartley(hartley(x if centred else x * before) * between)


def factors(width: int) -> np.ndarray:
    generator = np.random.default_rng(width)
    return generator.uniform(0.5, 2, width) * generator.choice([-1, 1], width)


@contextlib.contextmanager
def exactly() -> Iterator[None]:
    """On the CPU, since a GPU may multiply in TF32, and uncompiled, which needs no compiler."""
    traced: list[None] = []
    counted = mx.compile(lambda x: traced.append(None) or x)  # type: ignore[func-returns-value]
    counted(counted(mx.array(0)))  # MLX has no other way to ask whether it compiles
    mx.disable_compile()
    try:
        with mx.stream(mx.cpu), np.errstate(all="ignore"):
            yield
    finally:
        if len(traced) == 1:
            mx.enable_compile()


def _uneven(path: str, x: mx.array) -> mx.array:
    """Lazily. Gains start as ones, which would hide them."""
    key = mx.random.key(zlib.crc32(path.encode()))
    floating = mx.issubdtype(x.dtype, mx.floating)
    return mx.random.uniform(0.5, 1.5, x.shape, key=key) if floating else x


def _origins(ends: list[mx.array], starts: list[mx.array]) -> list[set[int]]:
    """For each of `ends`, the indices of the `starts` from which it is computed."""
    graph = io.StringIO()
    names = {f"end_{i}": x * 1 for i, x in enumerate(ends)}  # an array has only one name
    mx.export_to_dot(graph, **names, **{f"start_{i}": x for i, x in enumerate(starts)})
    found = defaultdict(set, {f"start_{i}": {i} for i in range(len(starts))})
    for before, after in re.findall(r'"?(\w+)"? -> "?(\w+)', graph.getvalue()):  # inputs first
        found[after] |= found[before]
    return [found[name] for name in names]


class Probe:
    """Use it within `exactly`."""

    def __init__(self, config: Config) -> None:
        self._model = model = empty_model(config).eval()
        model.update(tree_map_with_path(_uneven, model.parameters()))
        self.parts: dict[str, nn.Module] = {
            path: module
            for path, module in model.named_modules()
            if len(module.modules()) == 1 and arrays_in(module.parameters())
        }
        self._outputs: list[Any] = []  # by the number of the call
        self.calls = self._run({}, 1.0)
        self._unchanged = {size: self._run({}, size) for size in _MAGNITUDES}
        self.first_calls = {call.path: call for call in reversed(self.calls)}
        called = {call.path.removesuffix(AS_HEAD) for call in self.calls}
        self.idle = self.parts.keys() - called  # a longer text, or another one, may call them
        # By part: those that feed its first input, and those that its output feeds in any way.
        self.sources: dict[str, set[str]] = defaultdict(set)
        self.consumers: dict[str, set[str]] = defaultdict(set)
        self.read_directly: set[str] = set()  # parts whose weights other code uses too
        self._connect()

    def _connect(self) -> None:
        calls = zip(self.calls, self._outputs, strict=False)
        outputs = [(call.path, y) for call, output in calls for y in arrays_in(output)]
        weights = [(p, x) for p, part in self.parts.items() for x in arrays_in(part.parameters())]
        inputs = [(call.path, i, x) for call in self.calls for i, x in enumerate(call.inputs)]
        starts = outputs + weights
        origins = _origins([x for *_, x in inputs], [x for _, x in starts])
        for (path, place, _), found in zip(inputs, origins, strict=True):
            feeding = {starts[i][0] for i in found if i < len(outputs)}
            self.read_directly |= {starts[i][0] for i in found if i >= len(outputs)}
            self.sources[path] |= set() if place else feeding
            for source in feeding:
                self.consumers[source].add(path)

    def _run(self, changes: Changes, magnitude: float) -> list[Call]:
        calls: list[Call] = []

        def stand_in(path: str, call: Hook, *args: Any, **kwargs: Any) -> Any:
            number = len(calls)
            calls.append(Call(path, args, kwargs))
            if number == len(self._outputs):
                self._outputs.append(_random_like(call(*args, **kwargs), number))
                return self._outputs[number]
            return tree_map(partial(_changed, changes.get(path), magnitude), self._outputs[number])

        tables = {p: part for p, part in self.parts.items() if isinstance(part, EMBEDDINGS)}
        hooks = [(m, partial(stand_in, p + AS_HEAD * (p in tables))) for p, m in self.parts.items()]
        with hooked(hooks, [(m, partial(stand_in, p)) for p, m in tables.items()]):
            logits = self._model(mx.arange(_TOKENS)[None])
        return [*calls, Call(LOGITS, (logits,), {})]

    def disproved(self, outputs: Changes, inputs: Changes, watched: Collection[str]) -> set[str]:
        """Change `outputs`. The watched parts whose input then does not change as `inputs` says."""
        wrong: set[str] = set()
        for magnitude, unchanged in self._unchanged.items():
            if len(wrong) == len(watched):
                break
            pairs = zip(self._run(outputs, magnitude), unchanged, strict=True)
            looked_at = [pair for pair in pairs if pair[0].path in watched]
            mx.eval([call.inputs for pair in looked_at for call in pair])
            for call, before in looked_at:
                if not _follows(call, before, inputs.get(call.path), overflows=magnitude > 1):
                    wrong.add(call.path)
        return wrong

    def computes_like(self, other: "Probe") -> bool:
        """Whether the parts, in their order and whatever their names, get the same inputs."""
        return len(self.calls) == len(other.calls) and all(map(_follows, self.calls, other.calls))


def _random_like(output: Any, seed: int) -> Any:
    generator = np.random.default_rng(seed)

    def like(y: Any) -> Any:
        if not isinstance(y, mx.array):
            return y
        if not mx.issubdtype(y.dtype, mx.floating):
            return mx.zeros(y.shape, y.dtype)
        return mx.array(generator.standard_normal(y.shape, np.float32))

    return tree_map(like, output)


def _changed(change: Change | None, magnitude: float, y: Any) -> Any:
    if not isinstance(y, mx.array) or y.dtype != mx.float32:
        return y
    return mx.array(change(magnitude * as_numpy(y)), mx.float32) if change else magnitude * y


def _follows(
    call: Call, before: Call, change: Change | None = None, overflows: bool = False
) -> bool:
    """`change` is of the first input. With `overflows`, one that was not finite proves nothing."""
    for place, (x, old) in enumerate(zip(call.inputs, before.inputs, strict=True)):
        wanted = change(as_numpy(old)) if change and not place else as_numpy(old)
        if not agree(as_numpy(x), wanted) and (np.isfinite(wanted).all() or not overflows):
            return False
    return True
