from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_hadamard import kernels, load
from mlx_hadamard.backends.cuda import megakernel, step
from mlx_hadamard.kernels import Attention, DeltaRule, Heads, Norm, Scheme, selfcheck
from mlx_hadamard.kernels.gpu import attend, checked, cuda, delta_net, jit, trellis
from mlx_hadamard.kernels.gpu import backend as gpu
from mlx_hadamard.models import layers
from support.matrices import LOW, coded, in_mxfp4, packed
from support.oracle import normal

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
def test_the_kernels_compile(cuda_compiler, monkeypatch, architecture):
    files = set()

    def compile_only(launch):
        if launch.file not in files:
            assert cuda_compiler.machine_code(cuda.source_alone(launch.cuda_call()[0]))
        files.add(launch.file)
        return lambda inputs: launch.promised

    monkeypatch.setattr(cuda_compiler, "architecture", lambda: architecture)
    monkeypatch.setattr(cuda, "multiprocessors", lambda: 132)
    monkeypatch.setattr(cuda, "shared_memory", lambda: 227 << 10)
    monkeypatch.setattr(jit.Launch, "kernel", compile_only)
    monkeypatch.setattr(checked, "trusted", lambda *_: True)
    for module in checked, trellis:
        monkeypatch.setattr(module, "is_cuda", lambda: True)
    x, table = normal(2, 96, dtype=mx.float16), coded(LOW, mixed=False, dtype=mx.float16)
    for matrix in table, packed(8, 96, Scheme(3, 32), mx.float16):
        files.discard("product.cu")
        gpu.linear(x, matrix)
        gpu.unpacked(matrix, mx.bfloat16)
    gpu.linear(x[:1], in_mxfp4(8, 96)[0])
    gpu.look_up(table, mx.arange(3), mx.float16)
    gpu.trellis_sweep(*selfcheck.exact_trellis_sweep(2, 2), 5, 9)
    gpu.transform(x, Norm(x[0], 1e-5))
    wanted = {"stage.cu", "product.cu"} if architecture > 75 else {"matvec.cu", "trellis_matvec.h"}
    assert files >= wanted | {"trellis_sweep.h", "trellis_look_up.h", "unpack.cu", "transform.h"}


def test_a_step_of_eight_tokens_compiles(cuda_compiler, monkeypatch):
    monkeypatch.setattr(cuda, "multiprocessors", lambda: 132)
    attention = Attention(heads=Heads(16, 4, 256, frequencies=mx.ones(32)), scale=1.0)
    qkv, access = mx.zeros((1, 8, 24 * 256), mx.bfloat16), attend.CacheAccess(*[False] * 4)
    reading = attend.example(attention, access, qkv.shape, qkv.dtype)
    rule = DeltaRule(
        taps=mx.ones((512, 4, 1)), log_rates=mx.ones(2), step_biases=mx.ones(2), key_heads=1,
        key_size=128, norm=Norm(mx.ones(128), 1e-6),
    )  # fmt: skip
    states = mx.zeros((1, 3, 512), qkv.dtype), mx.zeros((1, 2, 128, 128))
    (recurring,) = delta_net._step(rule, *states, qkv[..., :772])
    for launch in recurring, *attend._launches(qkv, attention, access, reading):
        assert cuda_compiler.machine_code(cuda.source_alone(launch.cuda_call()[0]))


def test_the_kernels_of_a_hybrid_mixture_compile(cuda_compiler, source, converted, request):
    """Nothing runs. Each source goes to the real compiler, and its launch gives zeros."""
    folder, names = converted(source("qwen3_5_moe"), dtype="float16"), set()
    request.getfixturevalue("on_cuda")

    def compile_only(name, text, _):
        if (kind := name.rpartition("_")[0]) not in names:
            assert cuda_compiler.machine_code(text)
        names.add(kind)
        return lambda output_shapes, output_dtypes, **_: [
            *map(mx.zeros, output_shapes, output_dtypes)
        ]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "kernel", compile_only)
        patch.setattr(cuda, "kernel_alone", cuda.kernel_alone.__wrapped__)
        patch.setattr(megakernel, "_kernel", megakernel._kernel.__wrapped__)
        patch.setattr(layers, "_widen", lambda *_: None)
        for module in checked, step:
            patch.setattr(module, "trusted", lambda *_: True)
        cache = make_prompt_cache(model := load(folder)[0])
        model(mx.zeros((1, 40), mx.int32), cache=cache)
        kernels.draw(model(mx.array([[1]]), cache=cache)[0, 0], kernels.Drawing(), 0)
    assert names >= {"embed", "sort_choices", "grouped", "delta_scan", "megakernel", "likeliest"}
