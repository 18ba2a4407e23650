"""A backward pass that holds one decoder layer at a time, and reads the source's own weights.

A forward pass first writes to the journal what each decoder layer takes and gives. From the last
layer to the first, each is then read again, and run and differentiated on a few windows at a time.

The architecture's own code around the layers is differentiated with the layers' results replayed:
after the last layer, before each that gets another stream than the last one gave, and at the start.
Where that code reads an older result than the latest, and does not just hand it to a layer, that
path gets no gradient.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from ... import kernels
from ...checkpoint.building import Weights
from ...checkpoint.streaming import read_weights_of, release
from ...models.acceleration import accelerate
from ...models.hooks import Hook, hooked
from ..journal import Journal
from ..source.opening import Source
from ..source.trace import Trace
from .layerwise import read_outer_weights, windows_at_once
from .slices import Slicer

Scalar = Callable[[list[mx.array]], mx.array]
_TOKENS_OF_A_PASS = 1 << 15  # whose activations are on the disk at once
_MOST_TOKENS_AT_ONCE = 4096
_KEPT_BYTES = 16  # on a GPU, for each value that a linear reads or gives


class Observer(Protocol):
    """What a backward pass is for."""

    def at_logits(self, logits: mx.array, window: int) -> mx.array:
        """The gradient with which the pass starts."""

    def watching(self, modules: dict[str, nn.Module]) -> AbstractContextManager[None]:
        """Around all the passes through these modules, whose weights are then in memory."""

    def gradients(self, function: Scalar, inputs: list[mx.array], windows: range) -> list[mx.array]:
        """Those of `function(inputs)`. On their way they pass the modules that are watched."""

    def finish(self, stage: str) -> None:
        """No more gradients will pass its modules."""


def windows_of_a_pass(length: int) -> int:
    return max(_TOKENS_OF_A_PASS // length, 1)


def windows_differentiated_at_once(layout: Trace, length: int) -> int:
    """One keeps a CPU busy. On a GPU they may take a quarter of the memory."""
    values = max((layout.values(layout.paths(stage)) for stage in layout.decoder_layers), default=0)
    tokens = min(
        (kernels.gpu_memory() or 0) // (4 * _KEPT_BYTES * values + 1), _MOST_TOKENS_AT_ONCE
    )
    return max(min(tokens // length, windows_at_once(layout, length)), 1)


@dataclass(frozen=True)
class _Saved:
    """Stands for the activations of all windows, which are in the journal."""

    entry: str


Values = dict[_Saved, mx.array]
Loss = Callable[[Values, range], mx.array]  # of the activations of some windows


@dataclass(frozen=True)
class _Call:
    path: str
    arguments: Any  # positional and by keyword, with a `_Saved` for each array of activations
    result: Any  # likewise


class _Reached(Exception):
    """The model has come to the last layer of interest, so the rest of it need not run."""


def _saved_in(tree: Any) -> list[_Saved]:
    return list(dict.fromkeys(x for _, x in tree_flatten(tree) if isinstance(x, _Saved)))


def _filled(tree: Any, values: Values) -> Any:
    return tree_map(lambda x: values[x] if isinstance(x, _Saved) else x, tree)


def _weighted_sum(saved: Any, tree: Any, gradients: Values) -> mx.array:
    """A scalar whose gradient at each array of `tree` is that of its place in `saved`."""
    arrays = dict(tree_flatten(tree))
    places = {key: place for place, key in tree_flatten(saved) if isinstance(key, _Saved)}
    terms = (arrays[places[key]] * gradients[key] for key in places if key in gradients)
    return sum((term.astype(mx.float32).sum() for term in terms), mx.array(0.0))


def _fresh_model(source: Source) -> nn.Module:
    return accelerate(source.checkpoint.plain_model(), source.checkpoint.config, lazy=True)


class _Tape:
    """Each call of a decoder layer, in order."""

    def __init__(self, journal: Journal, slicer: Slicer) -> None:
        self.calls: list[_Call] = []
        self._journal, self._slicer = journal, slicer
        self._keys: list[_Saved] = []
        self._latest: dict[int, tuple[weakref.ref[mx.array], _Saved]] = {}  # by an array's id

    def _saved(self, x: Any) -> Any:
        if not self._slicer.is_by_window(x) or not mx.issubdtype(x.dtype, mx.floating):
            return x
        if id(x) not in self._latest or self._latest[id(x)][0]() is not x:
            self._keys.append(key := _Saved(f"activations-{len(self._keys)}"))
            self._journal.write(key.entry, True, {"x": x}, lasting=False)
            self._latest[id(x)] = weakref.ref(x), key
        return self._latest[id(x)][1]

    def add(self, path: str, arguments: Any, result: Any) -> None:
        self.calls.append(_Call(path, *tree_map(self._saved, (arguments, result))))

    def values(self, tree: Any) -> Values:
        """Lazily."""
        paths = {key: str(self._journal.path(key.entry)) for key in _saved_in(tree)}
        return {key: cast(Weights, mx.load(path))["x"] for key, path in paths.items()}

    def forget(self) -> None:
        for key in self._keys:
            self._journal.forget(key.entry)


def through_layers(
    model: nn.Module, layout: Trace, windows: np.ndarray, ran: Callable[[str, Any, Any], None]
) -> None:
    """Uses up a lazy model. `ran` gets each layer's path, its arguments and its result."""
    modules, left = dict(model.named_modules()), Counter(layout.decoder_layers)
    slicer, step = Slicer(layout, len(windows)), windows_at_once(layout, windows.shape[1])

    def run(path: str, call: Hook, *args: Any, **kwargs: Any) -> Any:
        read_weights_of(modules[path])
        ran(path, (args, kwargs), result := slicer.run(path, call, step, args, kwargs))
        left[path] -= 1  # a looped model runs each decoder layer several times
        release([] if left[path] else modules[path].modules())
        if not left.total():
            raise _Reached
        return result

    read_outer_weights(model, layout)
    with hooked((modules[path], partial(run, path)) for path in left), suppress(_Reached):
        model(mx.array(windows))
    release(modules.values())


class _Backward:
    def __init__(
        self, source: Source, windows: np.ndarray, tape: _Tape, observer: Observer
    ) -> None:
        self._source, self._windows, self._tape, self._observer = source, windows, tape, observer
        self._slicer = Slicer(source.layout, len(windows))
        step = windows_differentiated_at_once(source.layout, windows.shape[1])
        every = range(len(windows))
        # An entry lives from the last reader of its array to the call that made it.
        self._gradients: dict[range, Values] = {every[at : at + step]: {} for at in every[::step]}

    def _cut(self, tree: Any, windows: range) -> Any:
        return self._slicer.cut(tree, windows.start, len(windows))

    def _at(self, values: Values, windows: range) -> Values:
        return dict(zip(values, self._cut(list(values.values()), windows), strict=True))

    def _read(self, tree: Any) -> Values:
        mx.eval(list((values := self._tape.values(tree)).values()))
        return values

    def _gradients_at(self, values: Values, function: Loss, windows: range) -> list[mx.array]:
        def scalar(xs: list[mx.array]) -> mx.array:
            return function(dict(zip(values, xs, strict=True)), windows)

        return self._observer.gradients(scalar, self._cut(list(values.values()), windows), windows)

    def _differentiate(self, inputs: Any, function: Loss) -> None:
        """Add the gradients of `function` at the activations in `inputs`."""
        values = self._read(inputs)
        for windows, total in self._gradients.items():
            for key, x in zip(values, self._gradients_at(values, function, windows), strict=True):
                total[key] = total[key] + x if key in total else x
            mx.eval(list(total.values()))

    def _replay(
        self, model: nn.Module, latest: Values, windows: range, calls: int | None = None
    ) -> Any:
        """The logits, or the arguments of the first few `calls`. The layers compute nothing."""
        seen: list[Any] = []

        def replayed(_call: Hook, *args: Any, **kwargs: Any) -> Any:
            seen.append((args, kwargs))
            if len(seen) == calls:
                raise _Reached
            result = self._tape.calls[len(seen) - 1].result
            return _filled(result, self._at(self._tape.values(result), windows) | latest)

        modules = dict(model.named_modules())
        layers = (modules[path] for path in self._source.layout.decoder_layers)
        with hooked((layer, replayed) for layer in layers), suppress(_Reached):
            return model(mx.array(self._windows[windows.start : windows.stop]))
        return seen

    @contextmanager
    def _outside(self) -> Iterator[nn.Module]:
        """A model whose modules outside the decoder layers are read and watched."""
        model, layout = _fresh_model(self._source).train(), self._source.layout
        modules = {path: x for path, x in model.named_modules() if not layout.stage_of(path)}
        for name, tensor in tree_flatten(model.parameters()):
            mx.eval([] if layout.stage_of(name) else tensor)
        with self._observer.watching(modules):
            yield model
        release(modules.values())
        kernels.return_memory()

    def head(self) -> None:
        """Inside `mx.grad` every array stays alive, so the first gradient is found outside it."""
        values = self._read(self._tape.calls[-1].result)

        def of_window(at: int) -> list[mx.array]:
            window = range(at, at + 1)
            logits = self._replay(model, self._at(values, window), window)
            start, logits = self._observer.at_logits(logits, at), None
            return self._gradients_at(
                values,
                lambda latest, _: (self._replay(model, latest, window) * start).sum(),
                window,
            )

        with self._outside() as model:
            for windows, total in self._gradients.items():
                joined = self._slicer.joined(list(map(of_window, windows)))
                total.update(zip(values, joined, strict=True))

    def layer(self, call: _Call, modules: dict[str, nn.Module]) -> None:
        def through(inputs: Values, windows: range) -> mx.array:
            args, kwargs = _filled(self._cut(call.arguments, windows), inputs)
            result = modules[call.path](*args, **kwargs)
            return _weighted_sum(call.result, result, self._gradients[windows])

        read_weights_of(modules[call.path])
        with self._observer.watching(modules):
            self._differentiate(call.arguments, through)
        self._drop(_saved_in(call.result))

    def between(self, index: int, model: nn.Module) -> None:
        """From the stream that a layer was given to what the one before it gave, if they differ."""
        before, call = self._tape.calls[index - 1 : index + 1]
        stream = _saved_in(call.arguments)[0]

        def handing_on(latest: Values, windows: range) -> mx.array:
            arguments = self._replay(model, latest, windows, index + 1)[-1]
            return _weighted_sum(
                call.arguments, arguments, {stream: self._gradients[windows][stream]}
            )

        if stream not in _saved_in(before.result):
            self._differentiate(before.result, handing_on)

    def embeddings(self) -> None:
        def handing_in(_: Values, windows: range) -> mx.array:
            arguments = self._replay(model, {}, windows, len(self._tape.calls))
            saved = [call.arguments for call in self._tape.calls]
            return _weighted_sum(saved, arguments, self._gradients[windows])

        with self._outside() as model:
            self._differentiate([], handing_in)

    def _drop(self, keys: Iterable[_Saved]) -> None:
        for key in keys:
            for total in self._gradients.values():
                total.pop(key, None)


def backward_pass(
    source: Source,
    windows: np.ndarray,
    observer: Observer,
    journal: Journal,
    progress: Callable[[int, int], None],
) -> None:
    """If MLX cannot differentiate the model, it raises an error that `lacks_gradient` knows."""
    layout, tape = source.layout, _Tape(journal, Slicer(source.layout, len(windows)))
    left = Counter(layout.decoder_layers)
    steps = 3 * left.total()  # a layer's way back takes about twice as long as its way forward

    def taped(path: str, arguments: Any, result: Any) -> None:
        tape.add(path, arguments, result)
        progress(len(tape.calls), steps)

    gc.collect()  # a model that sampled the text may still be waiting for this
    try:
        progress(0, steps)
        through_layers(_fresh_model(source), layout, windows, taped)
        backward = _Backward(source, windows, tape, observer)
        backward.head()
        # Some of mlx-lm's kernels have no gradient, and are left out in training.
        modules = dict((model := _fresh_model(source).train()).named_modules())
        for index, call in reversed(list(enumerate(tape.calls))):
            own = {path: x for path, x in modules.items() if layout.stage_of(path) == call.path}
            backward.layer(call, own)
            left[call.path] -= 1
            if not left[call.path]:
                release(own.values())
                observer.finish(call.path)
            kernels.return_memory()
            if index:
                backward.between(index, model)
                progress(steps - 2 * index, steps)
        release(modules.values())
        backward.embeddings()
        observer.finish("")
        progress(steps, steps)
    finally:
        tape.forget()
