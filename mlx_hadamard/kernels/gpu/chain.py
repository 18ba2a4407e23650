"""Joins a sequence of CUDA launches into one. `src/chain.cu` says how its links take turns.

MLX spends about 10 µs of the host's time on each kernel, which is as long as a small one runs. A
link can also fetch its weights while the link before it finishes.
"""

import functools
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import mlx.core as mx

from . import cuda
from .jit import Launch
from .variant import read

THREADS = 512
_COUNTER_BYTES = _ALIGNMENT = 256


class _Code(NamedTuple):
    """All that decides the compiled code. Sizes are scalars, so it serves any batch."""

    functions: tuple[cuda.Function, ...]
    calls: tuple[str, ...]
    parameters: tuple[str, ...]

    def source(self, name: str) -> str:
        functions = "".join(
            function.source(f"link{index}", awaiting="await(done, earlier)")
            for index, function in enumerate(self.functions)
        )
        body = read("chain.cu").replace("LINKS", "".join(self.calls))
        return cuda.module(name, functions, THREADS, self.parameters, body)


@functools.cache
def _kernel(code: _Code, shared_bytes: int) -> Callable[..., list[mx.array]]:
    name = f"chain_{zlib.crc32(repr(code).encode()):08x}"
    return cuda.kernel(name, code.source(name), shared_bytes)


def fresh_counters() -> mx.array:
    return mx.contiguous(mx.zeros(_COUNTER_BYTES, mx.uint8))


class Chain:
    """A call replaces the inputs `given` and the `varying` scalars, and returns the `results`.

    `results` are among what the launches have promised. Their other outputs share one buffer, which
    starts with zeroed counters for the next call. Counters serve one call only.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        given: Sequence[mx.array],
        results: Sequence[mx.array],
        varying: Collection[str],
    ) -> None:
        self._inputs: list[mx.array] = []
        self._scalars: list[int] = []
        self._varying: list[tuple[int, str]] = []
        self._room = _COUNTER_BYTES
        self._pointers = {id(x): f"result{index}" for index, x in enumerate(results)}
        for x in given:
            self._pointer_to_input(x)
        functions, calls = zip(
            *(self._link(x, i, varying) for i, x in enumerate(launches)), strict=True
        )
        parameters = [
            *(f"const void* input{index}" for index in range(len(self._inputs))),
            "const void* counters",
            *(f"void* result{index}" for index in range(len(results))),
            "unsigned* next_counters",
            *(f"int scalar{index}" for index in range(len(self._scalars))),
        ]
        del self._inputs[: len(given)], self._pointers
        self.code = _Code(functions, calls, tuple(parameters))
        self._shared_bytes = max(launch.shared_bytes for launch in launches)
        self._layout = {
            "output_shapes": [*(x.shape for x in results), (self._room,)],
            "output_dtypes": [*(x.dtype for x in results), mx.uint8],
            "grid": (cuda.multiprocessors() * THREADS, 1, 1),
            "threadgroup": (THREADS, 1, 1),
        }

    def _scalar(self, value: int) -> str:
        self._scalars.append(value)
        return f"scalar{len(self._scalars) - 1}"

    def _pointer_to_input(self, x: mx.array) -> str:
        if id(x) not in self._pointers:
            self._pointers[id(x)] = f"input{len(self._inputs)}"
            self._inputs.append(x)
        return self._pointers[id(x)]

    def _pointer_to_output(self, x: mx.array) -> str:
        if id(x) not in self._pointers:
            self._pointers[id(x)] = f"((char*)next_counters + {self._scalar(self._room)})"
            self._room += x.nbytes + -x.nbytes % _ALIGNMENT
        return self._pointers[id(x)]

    def _link(
        self, launch: Launch, index: int, varying: Collection[str]
    ) -> tuple[cuda.Function, str]:
        assert launch.constants["THREADS"] == THREADS
        function, integers = launch.cuda_call()
        pointers = [*map(self._pointer_to_input, launch.inputs.values())]
        pointers += map(self._pointer_to_output, launch.promised)
        arguments = [f"({kind}){x}" for kind, x in zip(function.pointers, pointers, strict=True)]
        for name, value in zip(function.integers, integers, strict=True):
            if name in varying:
                self._varying.append((len(self._scalars), name))
            arguments.append(self._scalar(value))
        groups = self._scalar(launch.groups)
        return function, f"LINK({groups}, link{index}, {', '.join(arguments)})\n"

    @functools.cached_property
    def _run(self) -> Callable[..., list[mx.array]]:
        return functools.partial(_kernel(self.code, self._shared_bytes), **self._layout)

    def __call__(
        self, given: Sequence[mx.array], counters: mx.array, **varying: int
    ) -> list[mx.array]:
        """The results, and last the counters for the next call."""
        scalars = self._scalars.copy()
        for at, name in self._varying:
            scalars[at] = varying[name]
        return self._run(inputs=[*given, *self._inputs, counters], scalars=scalars)
