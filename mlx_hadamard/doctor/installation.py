"""What is installed, which back end that gives, and what to mend."""

import platform
import shutil
import sys
from importlib import metadata

import mlx.core as mx

from ..kernels.cpu import library
from ..kernels.device import on_cpu
from ..kernels.dispatch import backend
from ..kernels.gpu.jit import is_cuda

_CUDA_PACKAGES = ("mlx-cuda-13", "mlx-cuda-12")


def device_name() -> str:
    if on_cpu():
        return f"{platform.machine()} CPU"
    return str(mx.device_info().get("device_name", "GPU"))


def backend_name() -> str:
    if backend() is None:
        return "MLX's own operations"
    if on_cpu():
        return f"CPU kernels ({library.variant()}, {library.thread_count()} threads) and OpenBLAS"
    return "CUDA kernels" if is_cuda() else "Metal kernels"


def _overwritten(package: metadata.Distribution) -> bool:
    libraries = [file for file in package.files or () if file.name == "libmlx.so"]
    return any(file.locate().stat().st_size != file.size for file in libraries)  # type: ignore[attr-defined]


def unused_cuda() -> str | None:
    """Why a CUDA back end that is installed is not in use, and the cure."""
    if sys.platform != "linux" or is_cuda():
        return None
    for name in _CUDA_PACKAGES:
        try:
            package = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        if _overwritten(package):
            return (
                f"{name} is installed, but mlx-cpu has overwritten it, so this runs on the CPU. "
                f"Run `pip install --force-reinstall --no-deps {name}=={package.version}`."
            )
        return f"{name} is installed, but finds no GPU, so this runs on the CPU. Run `nvidia-smi`."
    return None


def problems() -> list[str]:
    """What keeps this machine below its speed, each with its cure."""
    found = [unused_cuda()]
    if sys.platform == "linux" and on_cpu() and library.load() is None:
        found.append(f"The CPU kernels are off: {library.failures[-1]}.")
    if on_cpu() and not any(found) and shutil.which("nvidia-smi"):
        found.append('An NVIDIA driver is here, but unused. Run `pip install "mlx[cuda13]"`.')
    return [problem for problem in found if problem]
