"""Has clang read a Metal kernel as C++ for OpenCL, which finds what the C++ shim lets through:
a pointer in the wrong address space, arithmetic in `double`, and a variable named `half`."""

import functools
import re
import subprocess
import sys
from pathlib import Path

_CANDIDATES = [
    ["clang"],
    *([f"clang-{version}"] for version in range(24, 13, -1)),
    [sys.executable, "-m", "ziglang", "clang"],
]
_FLAGS = [
    *("-x", "cl", "-cl-std=clc++2021", "-cl-no-stdinc", "--target=spir64", "-fsyntax-only"),
    *("-Xclang", "-cl-ext=-cl_khr_fp64,-__opencl_c_fp64", "-Werror=double-promotion"),
    *("-include", str(Path(__file__).with_suffix(".h"))),
]


def _compile(command, text):
    return subprocess.run([*command, *_FLAGS, "-"], input=text, capture_output=True, text=True)


@functools.cache
def clang():
    """A clang that knows the language, which takes version 14, or None."""
    for command in _CANDIDATES:
        try:
            if _compile(command, "").returncode == 0:
                return command
        except OSError:
            continue
    return None


def _as_opencl(source):
    """An OpenCL kernel cannot be a template, so its arguments become plain declarations."""
    helpers, parameters, kernel, arguments = re.match(
        r"(.*)template <(.*?)>\s*\[\[kernel\]\](.*)template \[\[host_name.*?decltype\(\w+<(.*?)>\)",
        source,
        re.S,
    ).groups()
    declarations = ""
    for parameter, argument in zip(parameters.split(","), arguments.split(","), strict=True):
        kind, name = parameter.split()
        start = "using" if kind == "typename" else f"constant constexpr {kind}"
        declarations += f"{start} {name} = {argument};\n"
    kernel = re.sub(r"\[\[.*?\]\]", "", kernel)
    kernel = re.sub(r"const constant (\w+)&", r"const \1", kernel)  # nor take a reference
    return f"{helpers}{declarations}__kernel{kernel}"


def errors_in(source):
    """What clang says against the source that MLX generates for a kernel. Empty if it passes."""
    done = _compile(clang(), _as_opencl(source))
    return done.stderr if done.returncode else ""
