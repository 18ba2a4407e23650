"""Tanh GELU through Apple's MPSGraph, reading and writing MLX's own memory.

MPSGraph runs on its own queue, so each call waits for MLX and then for itself. That is why MLX's
fused GELU is the default.

MPSGraph takes a buffer without an offset, and offsets are reported to wrap at 4 GiB anyway. So the
pages that hold the array are wrapped in a new buffer, without a copy, and GELU runs over all of
them. The neighbours that share its first and last page are computed too, and cut off afterwards.
"""

import ctypes
import functools
import importlib
import math
import mmap
import sys
import threading
from collections import OrderedDict
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..errors import InputError
from .cpu.buffers import Pins, address
from .reference import FUNCTIONS
from .selfcheck import Results, noise, trusted
from .tracing import transforming

_DATA_TYPES = {mx.float32: 0x10000020, mx.float16: 0x10000010, mx.bfloat16: 0x90000010}
_FLOAT32 = _DATA_TYPES[mx.float32]
_SHARED_STORAGE = 0
_MOST_EXECUTABLES = 64
_MOST_BYTES = 1 << 30  # in one run


def _build_gelu(graph: Any, x: Any, data_type: int) -> Any:
    """`x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2`, computed in float32."""

    def number(value: float) -> Any:
        return graph.constantWithScalar_dataType_(value, _FLOAT32)

    def times(a: Any, b: Any) -> Any:
        return graph.multiplicationWithPrimaryTensor_secondaryTensor_name_(a, b, None)

    def plus(a: Any, b: Any) -> Any:
        return graph.additionWithPrimaryTensor_secondaryTensor_name_(a, b, None)

    x = graph.castTensor_toType_name_(x, _FLOAT32, None)
    # tanh is ±1 in float32 beyond this, and Metal's fast tanh is NaN not much further out.
    near = graph.clampWithTensor_minValueTensor_maxValueTensor_name_(
        x, number(-5.5), number(5.5), None
    )
    slope = math.sqrt(2 / math.pi)
    inner = times(near, plus(number(slope), times(number(0.044715 * slope), times(near, near))))
    half = plus(number(0.5), times(number(0.5), graph.tanhWithTensor_name_(inner, None)))
    return graph.castTensor_toType_name_(times(x, half), data_type, None)


class _Runner:
    """One device and queue, and the executables that were used last."""

    def __init__(self, objc: Any, metal: Any, graphs: Any) -> None:
        self._objc, self._graphs = objc, graphs
        self._device = metal.MTLCreateSystemDefaultDevice()
        self._queue = self._device.newCommandQueue()
        self._executables: OrderedDict[tuple[int, int], Any] = OrderedDict()
        self._lock = threading.Lock()

    def _compile(self, length: int, data_type: int) -> Any:
        graphs = self._graphs
        graph = graphs.MPSGraph.alloc().init()
        x = graph.placeholderWithShape_dataType_name_([length], data_type, None)
        shaped = graphs.MPSGraphShapedType.alloc().initWithShape_dataType_([length], data_type)
        device = graphs.MPSGraphDevice.deviceWithMTLDevice_(self._device)
        return graph.compileWithDevice_feeds_targetTensors_targetOperations_compilationDescriptor_(
            device, {x: shaped}, [_build_gelu(graph, x, data_type)], None, None
        )

    def _executable(self, length: int, data_type: int) -> Any:
        key = length, data_type
        if key not in self._executables:
            self._executables[key] = self._compile(*key)
        self._executables.move_to_end(key)
        if len(self._executables) > _MOST_EXECUTABLES:
            self._executables.popitem(last=False)
        return self._executables[key]

    def _wrap(self, start: int, size: int, dtype: mx.Dtype) -> Any:
        memory = memoryview((ctypes.c_char * size).from_address(start)).cast("B")
        buffer = self._device.newBufferWithBytesNoCopy_length_options_deallocator_(
            memory, size, _SHARED_STORAGE, None
        )
        if buffer is None:
            raise RuntimeError("Metal would not wrap MLX's memory.")
        data = self._graphs.MPSGraphTensorData.alloc()
        return data.initWithMTLBuffer_shape_dataType_(
            buffer, [size // dtype.size], _DATA_TYPES[dtype]
        )

    def run(self, source: int, target: int, size: int, dtype: mx.Dtype) -> None:
        """GELU of `size` bytes, between two page-aligned addresses. It returns when done."""
        with self._lock, self._objc.autorelease_pool():
            executable = self._executable(size // dtype.size, _DATA_TYPES[dtype])
            x, y = self._wrap(source, size, dtype), self._wrap(target, size, dtype)
            executable.runWithMTLCommandQueue_inputsArray_resultsArray_executionDescriptor_(
                self._queue, [x], [y], None
            )


def _on_mac() -> bool:
    return sys.platform == "darwin"


@functools.cache
def runner() -> _Runner:
    if not _on_mac():
        raise InputError("--gelu mpsgraph needs a Mac. Use --gelu mlx, the default.")
    try:
        modules = map(importlib.import_module, ("objc", "Metal", "MetalPerformanceShadersGraph"))
        return _Runner(*modules)
    except ImportError:
        raise InputError(
            "--gelu mpsgraph needs PyObjC. Run "
            "`pip install pyobjc-framework-Metal pyobjc-framework-MetalPerformanceShadersGraph`."
        ) from None


def unchecked_gelu(x: mx.array) -> mx.array:
    page, item = mmap.PAGESIZE, x.itemsize
    pin, padded = Pins(), x
    if x.nbytes <= page:  # only a larger buffer is sure to own whole pages
        padded = mx.pad(x.reshape(-1), (0, 2 * page // item))
    start = pin(padded, None) or 0
    lead = start % page
    size = -(-(lead + x.nbytes) // page) * page
    # Rows of a page keep every axis within 32 bits. The spare one is room to align.
    pages = mx.contiguous(mx.zeros((size // page + 1, page // item), x.dtype))
    mx.eval(pages)
    skip = -address(pages) % page
    for at in range(0, size, _MOST_BYTES):
        source, target = start - lead + at, address(pages) + skip + at
        runner().run(source, target, min(_MOST_BYTES, size - at), x.dtype)
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    return mx.as_strided(pages, x.shape, strides, (skip + lead) // item)


def gelu(x: mx.array) -> mx.array:
    """Tanh GELU. MLX computes it where MPSGraph cannot, or has failed its self-check."""

    def trial() -> tuple[Results, Results]:
        small = (8 * noise((5, 9001))).astype(x.dtype)[1:]
        return [unchecked_gelu(small)], [nn.gelu_approx(small.astype(mx.float32))]

    fits = x.size and x.dtype in _DATA_TYPES and not transforming()
    if fits and trusted("MPSGraph GELU", ("mpsgraph", x.dtype), trial):
        return unchecked_gelu(x)
    return FUNCTIONS["gelu_tanh"](x.astype(mx.float32)).astype(x.dtype)
