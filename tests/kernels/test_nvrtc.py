from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlx.core as mx
import pytest

from mlx_hadamard.kernels import TrellisScheme, diagnosis, selfcheck
from mlx_hadamard.kernels.gpu import backend as gpu
from mlx_hadamard.kernels.gpu import jit, trellis

SOURCE = 'extern "C" __global__ void fill(float* y) { y[threadIdx.x] = 1; }'


@pytest.fixture
def compiled(cuda_compiler, monkeypatch):
    """The sources that have really been compiled."""
    sources, real = [], cuda_compiler._compile
    monkeypatch.setattr(cuda_compiler, "_compile", lambda *a: sources.append(a[0]) or real(*a))
    return sources


def kept_files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_code_is_compiled_once_for_a_source_a_compiler_and_a_gpu(
    cuda_compiler, compiled, monkeypatch
):
    first = cuda_compiler.machine_code(SOURCE)
    assert first.startswith(b"\x7fELF") and cuda_compiler.machine_code(SOURCE) == first
    assert len(compiled) == 1
    assert cuda_compiler.machine_code(SOURCE.replace("= 1", "= 2")) != first
    monkeypatch.setattr(cuda_compiler, "_version", lambda: (99, 0))
    cuda_compiler.machine_code(SOURCE)
    monkeypatch.setattr(cuda_compiler, "architecture", lambda: 86)
    assert cuda_compiler.machine_code(SOURCE) != first
    assert len(compiled) == 4


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:-1] + b"?"])
def test_a_damaged_file_is_replaced(cuda_compiler, compiled, tmp_path, damage):
    whole = cuda_compiler.machine_code(SOURCE)
    (file,) = kept_files(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    assert cuda_compiler.machine_code(SOURCE) == cuda_compiler.machine_code(SOURCE) == whole
    assert len(compiled) == 2


def test_several_may_fill_the_cache_at_once(cuda_compiler, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        results = set(pool.map(cuda_compiler.machine_code, [SOURCE] * 12))
    assert len(results) == len(kept_files(tmp_path)) == 1


def test_a_cache_that_cannot_be_written_is_no_error(cuda_compiler, tmp_path):
    (tmp_path / "mlx-hadamard").write_text("a file in the folder's place")
    assert cuda_compiler.machine_code(SOURCE).startswith(b"\x7fELF")


def test_the_compiler_says_what_is_wrong(cuda_compiler):
    with pytest.raises(RuntimeError, match="missing"):
        cuda_compiler.machine_code(SOURCE.replace("= 1", "= missing"))


@pytest.mark.parametrize("architecture", [75, 90])
def test_the_kernels_compile_for_cuda(cuda_compiler, monkeypatch, architecture):
    files = set()

    def compile_only(launch):
        axes = tuple(launch.inputs[name].ndim for name in jit._measured(launch.file))
        if launch.file not in files:
            assert cuda_compiler.machine_code(jit.cuda_source(launch.variant, axes))
        files.add(launch.file)
        return [mx.zeros(launch.outputs[name], dtype) for name, dtype in launch.variant.outputs]

    monkeypatch.setattr(cuda_compiler, "architecture", lambda: architecture)
    monkeypatch.setattr(jit.Launch, "__call__", compile_only)
    monkeypatch.setattr(gpu, "trusted", lambda *_: True)
    for module in gpu, trellis:
        monkeypatch.setattr(module, "is_cuda", lambda: True)
    for _, operation, arguments in diagnosis._cases():
        if hasattr(gpu, operation):
            getattr(gpu, operation)(*arguments)
        if operation == "linear":
            gpu.unpacked(arguments[1], mx.bfloat16)
            if layout := arguments[1].trellis:
                table = replace(arguments[1], scheme=TrellisScheme.of(layout._replace(mixed=False)))
                gpu.look_up(table, mx.arange(3), mx.float16)
    q = selfcheck.noise((1, 2, 1, 64))
    gpu.attend_prefix(q, q, q, mx.array([1]), 1.0)
    parts = {"begin.cu", "dialect.cu", "helpers.h", "prepare.h"}
    assert files == {path.name for path in jit._SOURCES.glob("*.[ch]*")} - parts
