"""MPSGraph as PyObjC spells it, evaluated with NumPy. It has only the selectors that are used."""

import contextlib
import mmap

import numpy as np

FLOAT32, FLOAT16, BFLOAT16 = 0x10000020, 0x10000010, 0x90000010
compiled, wrapped = [], []
autorelease_pool = contextlib.nullcontext


def _load(memory, data_type):
    if data_type == BFLOAT16:
        return (np.frombuffer(memory, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(memory, np.float32 if data_type == FLOAT32 else np.float16)


def _bytes(values, data_type):
    if data_type == BFLOAT16:
        return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16).tobytes()
    return values.astype(np.float32 if data_type == FLOAT32 else np.float16).tobytes()


class _Object:
    @classmethod
    def alloc(cls):
        return cls()


class _Tensor:
    def __init__(self, data_type, compute, *operands):
        self.data_type = data_type
        self.value = lambda fed: compute(*(x.value(fed) for x in operands))


def _elementwise(function, *operands):
    assert len({x.data_type for x in operands}) == 1, "MPSGraph does not promote types"
    return _Tensor(operands[0].data_type, function, *operands)


class MPSGraph(_Object):
    def init(self):
        return self

    def placeholderWithShape_dataType_name_(self, shape, data_type, name):
        tensor = _Tensor(data_type, None)
        tensor.shape, tensor.value = shape, lambda fed: fed
        return tensor

    def constantWithScalar_dataType_(self, scalar, data_type):
        return _Tensor(data_type, lambda: np.float32(scalar))

    def castTensor_toType_name_(self, x, data_type, name):
        return _Tensor(data_type, lambda values: values.astype(np.float32), x)

    def multiplicationWithPrimaryTensor_secondaryTensor_name_(self, a, b, name):
        return _elementwise(np.multiply, a, b)

    def additionWithPrimaryTensor_secondaryTensor_name_(self, a, b, name):
        return _elementwise(np.add, a, b)

    def clampWithTensor_minValueTensor_maxValueTensor_name_(self, x, low, high, name):
        return _elementwise(np.clip, x, low, high)

    def tanhWithTensor_name_(self, x, name):  # as fast math has it, which overflows to NaN
        return _elementwise(lambda u: (np.exp(2 * u) - 1) / (np.exp(2 * u) + 1), x)

    def compileWithDevice_feeds_targetTensors_targetOperations_compilationDescriptor_(
        self, device, feeds, targets, operations, descriptor
    ):
        ((x, shaped),) = feeds.items()
        assert isinstance(device, MPSGraphDevice) and shaped.layout == (x.shape, x.data_type)
        compiled.append(shaped.layout)
        return MPSGraphExecutable(shaped.layout, *targets)


class MPSGraphExecutable:
    def __init__(self, layout, target):
        self.layout, self.target = layout, target

    def runWithMTLCommandQueue_inputsArray_resultsArray_executionDescriptor_(
        self, queue, inputs, results, descriptor
    ):
        (x,), (y,), data_type = inputs, results, self.target.data_type
        assert x.layout == y.layout == self.layout and y.layout[1] == data_type
        with np.errstate(all="ignore"):  # the neighbours on a page may hold anything
            y.memory[:] = _bytes(self.target.value(_load(x.memory, data_type)), data_type)


class MPSGraphShapedType(_Object):
    def initWithShape_dataType_(self, shape, data_type):
        self.layout = shape, data_type
        return self


class MPSGraphTensorData(_Object):
    def initWithMTLBuffer_shape_dataType_(self, buffer, shape, data_type):
        assert len(buffer) == shape[0] * (data_type & 0xFF) // 8
        self.memory, self.layout = buffer, (shape, data_type)
        return self


class MPSGraphDevice:
    @classmethod
    def deviceWithMTLDevice_(cls, device):
        return cls()


class MTLDevice:
    def newCommandQueue(self):
        return object()

    def newBufferWithBytesNoCopy_length_options_deallocator_(self, memory, length, options, free):
        start = np.frombuffer(memory, np.uint8).ctypes.data
        wrapped.append((start, length))
        return None if start % mmap.PAGESIZE or length % mmap.PAGESIZE else memory


MTLCreateSystemDefaultDevice = MTLDevice
