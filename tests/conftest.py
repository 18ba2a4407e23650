import os

os.environ.setdefault("MLX_ENABLE_TF32", "0")  # the tests hold float32 to float32's rounding
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # test_cpu.py runs the kernels on several

import functools
import gc
import json
import sys

import mlx.core as mx
import pytest

import mlx_hadamard
from mlx_hadamard import kernels
from mlx_hadamard.cli import main
from mlx_hadamard.conversion import pipeline
from mlx_hadamard.conversion.source import reading
from mlx_hadamard.kernels import selfcheck
from mlx_hadamard.kernels.gpu import backend as gpu
from support import seeded
from support.models import TEXT
from support.shims import cuda_shim, mended, metal_shim
from support.wrappers import write_wrapper


def pytest_configure():
    # Seeded weights predict no text, so every conversion would warn. See `reading_checked`.
    pipeline.check_reading = lambda job: None
    if kernels.on_cuda():
        mended.install()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_real_model.py")  # the longest starts first


def pytest_collection_finish():
    gc.freeze()  # each conversion collects garbage, and need not walk the imported modules


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The folder of a seeded model. It is shared, so a test must not change it."""

    @functools.cache
    def write(config, dtype):
        folder = tmp_path_factory.mktemp("source") / "tiny"
        seeded.write_model(folder, settings := json.loads(config), getattr(mx, dtype))
        if settings["model_type"] == "gemma4_text":
            seeded.scale_gemma4_gains(folder)
        return folder

    def make(kind="llama", dtype="float32", **changes):
        return write(json.dumps(seeded.family_config(kind, **changes)), dtype)

    return make


@pytest.fixture(scope="session")
def wrapper(tmp_path_factory):
    """The folder of a seeded vision model, shared like `source`."""
    return functools.cache(lambda kind: write_wrapper(tmp_path_factory.mktemp(kind) / "tiny", kind))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "sample.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def converted(tmp_path_factory, text):
    """A quick conversion of a folder, shared like `source`."""

    @functools.cache
    def make(folder, **settings):
        output = tmp_path_factory.mktemp("converted") / "out"
        tokens = 1024 if settings.get("quantize", True) else 32  # only the solver needs many
        quick = {"effort": "fast", "calibration": text, "calibration_tokens": tokens}
        mlx_hadamard.convert(folder, output, **quick | settings)
        return output

    return make


@pytest.fixture
def reading_checked(monkeypatch):
    """Conversions score the built-in text with their source, as they do outside the tests."""
    monkeypatch.setattr(pipeline, "check_reading", reading.check_reading)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives its status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def on_cuda(monkeypatch):
    """The CUDA back end, real or shimmed. No kernel may fail its self-check meanwhile."""
    monkeypatch.setattr(selfcheck, "failures", [])
    if not kernels.on_cuda():
        if sys.platform != "linux" or metal_shim.compiler() is None:
            pytest.skip("the shim needs Linux and a C++ compiler")
        cuda_shim.install(monkeypatch)
    yield gpu
    assert not selfcheck.failures
