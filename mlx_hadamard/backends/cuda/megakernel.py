"""Joins a sequence of CUDA launches into one. `src/megakernel.cu` says how they share the GPU.

MLX spends about 10 µs of the host's time on each kernel, which is as long as a small one runs. An
instruction can also fetch its weights while those before it finish.
"""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...kernels.gpu import cuda
from ...kernels.gpu.jit import MEGAKERNEL_THREADS as THREADS
from ...kernels.gpu.jit import Launch
from ...kernels.gpu.variant import read

VARYING = frozenset("written length capacity offset mask_stride packed room packing".split())  # noqa: SIM905
MOST_PARAMETERS = 4000  # of 8 bytes at most. CUDA allows 32,764 bytes.
_FIELDS, _FIRST_ARGUMENT = 64, 3
_ALIGNMENT = 256
Shape = tuple[int, ...]
_Entry = tuple[int, int]  # the word of a parameter or -1, and a number to add


class Code(NamedTuple):
    """All that decides the compiled code. The order and the sizes of the instructions are data."""

    functions: tuple[cuda.Function, ...]
    pointers: int
    integers: int

    def source(self, name: str) -> str:
        functions, calls = f"#define FIELDS {_FIELDS}\n", ""
        for index, function in enumerate(self.functions):
            functions += function.source(f"run{index}", awaiting="await(done, earlier)")
            casts = [f"in_global_memory<{kind}>" for kind in function.pointers]
            casts += ["(int)"] * len(function.integers)
            arguments = (f"{cast}(fields[{at}])" for at, cast in enumerate(casts, _FIRST_ARGUMENT))
            calls += f"INSTRUCTION({index}, {', '.join(arguments)})\n"
        parameters = ["__grid_constant__ const void* const program", "void* counters"]
        parameters += ["void*"] * self.pointers + ["int"] * self.integers + ["int count"]
        body = read("megakernel.cu").replace("CASES", calls)
        return cuda.module(name, functions, f"{THREADS}, 1", parameters, body)


@functools.cache
def _kernel(code: Code, shared_bytes: int) -> Callable[..., list[mx.array]]:
    name = f"megakernel_{zlib.crc32(repr(code).encode()):08x}"
    return cuda.kernel(name, code.source(name), shared_bytes)


class Megakernel:
    """A call replaces the inputs `given` and the `VARYING` scalars, and returns the `results`.

    Those are among what the launches have promised. Their other outputs share one buffer. `same`
    maps the id of an input to the promised array that it stands for.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        given: Sequence[mx.array],
        results: Sequence[mx.array],
        same: Mapping[int, mx.array],
    ) -> None:
        promised = {id(x): x for launch in launches for x in launch.promised}
        known = {*promised, *same, *map(id, given)}
        inputs = (x for launch in launches for x in launch.inputs.values())
        self._constants = list({id(x): x for x in inputs if id(x) not in known}.values())
        arrays = *given, *self._constants, *results
        places = {id(x): (2 * index, 0) for index, x in enumerate(arrays, 2)}
        self._room, shared_word = 0, 2 * len(arrays) + 4
        for key, x in promised.items():
            if key not in places:
                places[key] = shared_word, self._room
                self._room += x.nbytes + -x.nbytes % _ALIGNMENT
        self._places = places | {key: places[id(x)] for key, x in same.items()}
        self._launches, self._dtypes = launches, [*(x.dtype for x in results), mx.uint8]
        self._program, functions, varying = self._written_out(first_integer=shared_word + 2)
        self.code = Code(functions, len(arrays) + 1, varying)

    def _written_out(self, first_integer: int) -> tuple[mx.array, tuple[cuda.Function, ...], int]:
        program = np.tile(np.array([-1, 0], np.int32), (len(self._launches) + 1, _FIELDS, 1))
        functions: dict[cuda.Function, int] = {}
        ticket = varying = 0
        for fields, launch in zip(program, self._launches, strict=False):
            function, integers = launch.cuda_call()
            index = functions.setdefault(function, len(functions))
            entries: list[_Entry] = [(-1, index), (-1, ticket), (-1, ticket + launch.groups)]
            entries += [self._places[id(x)] for x in (*launch.inputs.values(), *launch.promised)]
            for name, value in zip(function.integers, integers, strict=True):
                entries.append((first_integer + varying, 0) if name in VARYING else (-1, value))
                varying += name in VARYING
            fields[: len(entries)], ticket = entries, ticket + launch.groups
        program[-1, :_FIRST_ARGUMENT, 1] = -1, ticket, 2**31 - 1
        return mx.array(program) + 0, tuple(functions), varying  # the sum is in the GPU's memory

    @functools.cached_property
    def _run(self) -> Callable[..., list[mx.array]]:
        return functools.partial(
            _kernel(self.code, max(launch.shared_bytes for launch in self._launches)),
            output_dtypes=self._dtypes,
            grid=(cuda.multiprocessors() * THREADS, 1, 1),
            threadgroup=(THREADS, 1, 1),
        )

    def __call__(
        self, given: Sequence[mx.array], varying: Sequence[int], shapes: Sequence[Shape]
    ) -> list[mx.array]:
        """The results, which have `shapes`, and last the buffer of the other outputs."""
        counters = mx.contiguous(mx.zeros(64, mx.uint32))
        return self._run(
            inputs=[self._program, counters, *given, *self._constants],
            scalars=[*varying, len(self._launches)],
            output_shapes=[*shapes, (self._room,)],
        )

    def beside_its_launches(
        self, given: Sequence[mx.array], shapes: Sequence[Shape]
    ) -> tuple[list[mx.array], list[mx.array]]:
        """What each function first gives in the megakernel, and by itself from the same inputs."""
        varying = [n for x in self._launches for name, n in x.scalars.items() if name in VARYING]
        mx.eval(outputs := self(given, varying, shapes))
        arrays = [*given, *self._constants, *outputs]

        def value(x: mx.array) -> mx.array:
            word, start = self._places[id(x)]
            if (array := arrays[word // 2 - 2]) is not outputs[-1]:
                return array
            return array[start : start + x.nbytes].view(x.dtype).reshape(x.shape)

        firsts = {launch.variant: launch for launch in reversed(self._launches)}.values()
        # A staged input has gaps that nothing writes, and the product after it shows the rest.
        firsts = [launch for launch in firsts if launch.file != "stage.cu"]  # type: ignore[assignment]
        alone = [replace(x, inputs={k: value(y) for k, y in x.inputs.items()})() for x in firsts]
        return [value(x.promised[0]) for x in firsts], [results[0] for results in alone]
