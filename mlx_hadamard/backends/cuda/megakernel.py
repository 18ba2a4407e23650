"""Joins a sequence of CUDA launches into one. `src/megakernel.cu` says how they share the GPU.

MLX spends about 10 µs of the host's time on each kernel, which is as long as a small one runs. An
instruction can also fetch its weights while those before it finish, and those that do not depend
on one another run side by side.
"""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...kernels.gpu import cuda
from ...kernels.gpu.jit import MEGAKERNEL_THREADS as THREADS
from ...kernels.gpu.jit import Launch
from ...kernels.gpu.variant import read
from ...program.pools import ALIGNMENT, Pool
from .waves import in_waves

VARYING = frozenset("written length capacity offset mask_stride packed room packing".split())  # noqa: SIM905
MOST_PARAMETERS = 4000  # of 8 bytes at most. CUDA allows 32,764 bytes.
_FIELDS, _FIRST_ARGUMENT = 64, 5
_Entry = tuple[int, int]  # the word of a parameter or -1, and a number to add


class Code(NamedTuple):
    """All that decides the compiled code. The order and the sizes of the instructions are data."""

    functions: tuple[cuda.Function, ...]
    pointers: int
    integers: int

    def source(self, name: str) -> str:
        functions, calls = f"constexpr int FIELDS = {_FIELDS}, GROUP_THREADS = {THREADS};\n", ""
        for index, function in enumerate(self.functions):
            functions += function.source(f"run{index}", waits=True)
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


def _stacks(results: Sequence[mx.array]) -> list[list[int]]:
    """The results that share an output. MLX's work for a kernel is its inputs times its outputs."""
    alike = defaultdict(list)
    for index, x in enumerate(results[1:], 1):
        alike[x.shape, x.dtype].append(index)
    return [[0], *alike.values()]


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
        pools: Sequence[Pool],
    ) -> None:
        promised = {id(x): x for launch in launches for x in launch.promised}
        places = {
            id(x): (2 * index, start)
            for index, pool in enumerate(pools, 2 + len(given))
            for x, start in pool.members
        }
        known = {*promised, *same, *map(id, given), *places}
        inputs = (x for launch in launches for x in launch.inputs.values())
        self._constants = [pool.whole for pool in pools]
        self._constants += {id(x): x for x in inputs if id(x) not in known}.values()
        arrays = *given, *self._constants
        places |= {id(x): (2 * index, 0) for index, x in enumerate(arrays, 2)}
        self._stacks, self._shapes, self._dtypes = _stacks(results), [], []
        for index, members in enumerate(self._stacks, len(arrays) + 2):
            first = results[members[0]]
            places |= {id(results[n]): (2 * index, i * first.nbytes) for i, n in enumerate(members)}
            self._shapes.append((len(members) * len(first), *first.shape[1:]))
            self._dtypes.append(first.dtype)
        pointers, room = len(arrays) + len(self._stacks) + 1, 0
        for key, x in promised.items():
            if key not in places:
                places[key] = 2 * pointers + 2, room
                room += x.nbytes + -x.nbytes % ALIGNMENT
        self._shapes.append((room,))
        self._dtypes.append(mx.uint8)
        self._order = np.argsort([n for members in self._stacks for n in members]).tolist()
        self._places = places | {key: places[id(x)] for key, x in same.items()}
        self._launches = launches
        self._varying = [(x, name) for x in launches for name in x.scalars if name in VARYING]
        self._program, functions = self._written_out(same, first_integer=2 * pointers + 4)
        # MLX gives each launch a contiguous copy of its own, at less cost than new zeros.
        self._counters = mx.broadcast_to(mx.array(0, mx.uint32), (64,))
        self.code = Code(functions, pointers, len(self._varying))

    def _written_out(
        self, same: Mapping[int, mx.array], first_integer: int
    ) -> tuple[mx.array, tuple[cuda.Function, ...]]:
        program = np.tile(np.array([-1, 0], np.int32), (len(self._launches) + 1, _FIELDS, 1))
        words = {(id(x), name): at for at, (x, name) in enumerate(self._varying, first_integer)}
        functions: dict[cuda.Function, int] = {}
        rows, ticket = iter(program), 0
        written: dict[int, int] = {}  # the groups that are done once a promised array is
        for wave in in_waves(self._launches, same):
            awaited = ticket
            for launch, sized in wave:
                function, integers = sized.cuda_call()
                index, end = functions.setdefault(function, len(functions)), ticket + sized.groups
                early = (id(same.get(id(x), x)) for x in map(launch.inputs.get, launch.early))
                sooner = max((written.get(key, 0) for key in early), default=0)
                entries: list[_Entry] = [(-1, n) for n in (index, ticket, end, awaited, sooner)]
                entries += [
                    self._places[id(x)] for x in (*launch.inputs.values(), *launch.promised)
                ]
                for name, value in zip(function.integers, integers, strict=True):
                    entries.append((words[id(launch), name], 0) if name in VARYING else (-1, value))
                next(rows)[: len(entries)], ticket = entries, end
            written |= {id(x): ticket for launch, _ in wave for x in launch.promised}
        program[-1, :3, 1] = -1, ticket, 2**31 - 1
        return mx.array(program) + 0, tuple(functions)  # the sum is in the GPU's memory

    @functools.cached_property
    def _run(self) -> Callable[..., list[mx.array]]:
        return functools.partial(
            _kernel(self.code, max(launch.shared_bytes for launch in self._launches)),
            output_shapes=self._shapes,
            output_dtypes=self._dtypes,
            grid=(cuda.multiprocessors() * THREADS, 1, 1),
            threadgroup=(THREADS, 1, 1),
        )

    def _outputs(self, given: Sequence[mx.array], varying: Sequence[int]) -> list[mx.array]:
        return self._run(
            inputs=[self._program, self._counters, *given, *self._constants],
            scalars=[*varying, len(self._launches)],
        )

    def __call__(self, given: Sequence[mx.array], varying: Sequence[int]) -> list[mx.array]:
        pieces: list[mx.array] = []
        for x, members in zip(self._outputs(given, varying), self._stacks, strict=False):
            pieces += mx.split(x, len(members)) if members[1:] else [x]
        return [pieces[at] for at in self._order]

    def beside_its_launches(
        self, given: Sequence[mx.array]
    ) -> tuple[list[mx.array], list[mx.array]]:
        """What each function first gives in the megakernel, and by itself from the same inputs."""
        mx.eval(outputs := self._outputs(given, [x.scalars[name] for x, name in self._varying]))
        inputs = [*given, *self._constants]

        def value(x: mx.array) -> mx.array:
            word, start = self._places[id(x)]
            if (index := word // 2 - 2) < len(inputs):
                return given[index] if index < len(given) else x
            own = outputs[index - len(inputs)].flatten().view(mx.uint8)[start : start + x.nbytes]
            return own.view(x.dtype).reshape(x.shape)

        firsts = {launch.variant: launch for launch in reversed(self._launches)}.values()
        # A staged input has gaps that nothing writes, and the product after it shows the rest.
        firsts = [launch for launch in firsts if launch.file != "stage.cu"]  # type: ignore[assignment]
        alone = [replace(x, inputs={k: value(y) for k, y in x.inputs.items()})() for x in firsts]
        return [value(x.promised[0]) for x in firsts], [results[0] for results in alone]
