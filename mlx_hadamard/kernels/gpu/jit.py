"""Turns a kernel's source file and its constants into a CUDA or a Metal kernel, and runs it."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import mlx.core as mx

from . import cuda
from .variant import Variant, measured, read

MEGAKERNEL_THREADS = 512  # of each launch that can be one of its instructions
FEWEST_IN_DEVICE_MEMORY = 8  # MLX hands Metal a smaller input as `constant`, in another kernel


@functools.cache
def is_cuda() -> bool:
    return mx.cuda.is_available()


@functools.cache
def _metal_kernel(variant: Variant) -> Any:
    inputs, outputs = ([name for name, _ in arrays] for arrays in (variant.inputs, variant.outputs))
    body = read("begin.metal") + read(variant.file)
    header = variant.defines + read("dialect.metal") + read("helpers.h")
    return mx.fast.metal_kernel(variant.name, inputs, outputs, body, header=header)


class Spread(NamedTuple):
    """Of a launch that can do its work with any number of thread groups."""

    work: int  # in proportion to the bytes that it reads
    over: Callable[[int], tuple[int, dict[str, int]]]  # its groups and scalars, by multiprocessors


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. `constants` must hold THREADS, the size of a thread group."""

    file: str
    constants: dict[str, float]
    inputs: dict[str, mx.array]
    outputs: Mapping[str, tuple[int, ...]]
    dtype: mx.Dtype
    groups: int
    other_dtypes: Mapping[str, mx.Dtype] = field(default_factory=dict)  # of outputs not in `dtype`
    # Only CUDA has these four. The bytes must follow from the constants: MLX reserves them once.
    scalars: Mapping[str, int] = field(default_factory=dict)
    shared_bytes: int = 0
    spread: Spread | None = None
    early: Sequence[str] = ()  # the inputs that it reads after AWAIT_EARLY, which is before AWAIT
    passed_on: Sequence[mx.array] = ()  # of the last in a sequence: earlier results, after its own

    def on(self, multiprocessors: int) -> "Launch":
        assert self.spread is not None
        groups, scalars = self.spread.over(multiprocessors)
        return replace(self, groups=groups, scalars=scalars)

    @functools.cached_property
    def variant(self) -> Variant:
        return Variant(
            file=self.file,
            constants=tuple(self.constants.items()),
            inputs=tuple((name, array.dtype) for name, array in self.inputs.items()),
            outputs=tuple((name, self.other_dtypes.get(name, self.dtype)) for name in self.outputs),
            dtype=self.dtype,
        )

    @property
    def pipeline(self) -> Hashable:
        """Two launches run the same machine code if this is equal."""
        if is_cuda():
            return self.variant
        return self.variant, tuple(x.size < FEWEST_IN_DEVICE_MEMORY for x in self.inputs.values())

    @functools.cached_property
    def promised(self) -> list[mx.array]:
        """They stand for the outputs, as inputs of later launches in a sequence."""
        return [mx.zeros(self.outputs[name], dtype) for name, dtype in self.variant.outputs]

    def cuda_call(self) -> tuple[cuda.Function, list[int]]:
        """The function, and the values of its integers."""
        shapes = {
            name: self.inputs[name].shape for name in measured(self.file) if name in self.inputs
        }
        axes = tuple((name, len(shape)) for name, shape in shapes.items())
        sizes = [size for shape in shapes.values() for size in shape]
        return cuda.Function(self.variant, axes, tuple(self.scalars)), [
            *sizes,
            *self.scalars.values(),
        ]

    def kernel(self) -> Callable[..., list[mx.array]]:
        """It takes a list of `inputs`, which may be others of the same shapes and dtypes."""
        threads = self.constants["THREADS"]
        arguments: dict[str, Any] = {
            "grid": (self.groups * threads, 1, 1),
            "threadgroup": (threads, 1, 1),
            "output_shapes": list(self.outputs.values()),
            "output_dtypes": [dtype for _, dtype in self.variant.outputs],
        }
        if not is_cuda():
            template = [("T", self.dtype)]
            return functools.partial(_metal_kernel(self.variant), template=template, **arguments)
        function, integers = self.cuda_call()
        alone = cuda.kernel_alone(function, self.shared_bytes)
        return functools.partial(alone, scalars=integers, **arguments)

    def __call__(self) -> list[mx.array]:
        return self.kernel()(inputs=list(self.inputs.values()))


def one_by_one(launches: Sequence[Launch]) -> list[mx.array]:
    """The results of the last. Each may read what an earlier one has `promised`."""
    *earlier, last = launches
    results: dict[int, mx.array] = {}

    def run(launch: Launch) -> list[mx.array]:
        return launch.kernel()(inputs=[results.get(id(x), x) for x in launch.inputs.values()])

    for launch in earlier:
        results |= zip(map(id, launch.promised), run(launch), strict=True)
    return run(last) + [results[id(x)] for x in last.passed_on]
