"""Compiles the C kernels, once for each instruction set.

The wheel's build runs this file by its path, so it imports only the standard library.
"""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = FOLDER / "src"

_AVX2 = ("avx2", "fma", "bmi2", "f16c")
_X86_FEATURES = {
    "avx512": (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq"),
    "avx2": _AVX2,
}
_X86_FLAGS = {
    "avx512": ("-march=skylake-avx512", "-mprefer-vector-width=512"),
    "avx2": ("-march=haswell",),
}
_FLAGS = (
    *("-O3", "-std=gnu11", "-shared", "-fPIC", "-pthread", "-s", "-fvisibility=hidden"),
    *("-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
)


def variants() -> list[str]:
    """The builds for this kind of processor, fastest first."""
    return [*_X86_FEATURES, "baseline"] if platform.machine() == "x86_64" else ["baseline"]


def supported_variants() -> list[str]:
    """The builds that this processor can run, fastest first."""
    features = set(Path("/proc/cpuinfo").read_text().split())
    return [name for name in variants() if features.issuperset(_X86_FEATURES.get(name, ()))]


def library_name(variant: str) -> str:
    """A file name that changes with the source, so that a stale build is never loaded."""
    digest = hashlib.sha256(repr((_FLAGS, _X86_FLAGS, platform.machine())).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"kernels-{variant}-{digest.hexdigest()[:12]}.so"


def system_compiler() -> list[str] | None:
    """The command of a C compiler that can build a shared library here, if there is one."""
    command = shlex.split(os.environ.get("CC", "cc"))
    if not command or shutil.which(command[0]) is None:
        return None
    with tempfile.TemporaryDirectory() as scratch:  # a compiler may be there without its headers
        probe = [*command, "-shared", "-x", "c", "-", "-o", f"{scratch}/probe.so"]
        done = subprocess.run(probe, input=b"#include <link.h>\n", capture_output=True)
    return command if done.returncode == 0 else None


def _compile_command(variant: str) -> list[str]:
    flags = _X86_FLAGS.get(variant, ())
    if command := system_compiler():
        return [*command, *flags]
    if importlib.util.find_spec("ziglang") is None:
        raise OSError("no C compiler was found; install one, or run `pip install ziglang`")
    # Zig spells processor names with underscores.
    flags = tuple(flag.replace("skylake-", "skylake_") for flag in flags)
    target = f"{platform.machine()}-linux-gnu.2.28"
    return [sys.executable, "-m", "ziglang", "cc", "-target", target, *flags]


def compile_library(variant: str, folder: Path) -> Path:
    """Build one variant into `folder`, unless it is there already."""
    library = folder / library_name(variant)
    if library.exists():
        return library
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, library.name)
        sources = sorted(map(str, SOURCES.glob("*.c")))
        command = [*_compile_command(variant), *_FLAGS, *sources, "-lm", "-o", str(built)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            raise OSError(f"the C compiler failed: {done.stderr[-2000:]}")
        built.replace(library)
    return library
