"""NVIDIA's compiler from its wheel, for a machine whose MLX does not link it."""

import ctypes
import functools
from importlib import metadata


@functools.cache
def library():
    files = {file.name: file.locate() for file in metadata.files("nvidia-cuda-nvrtc")}
    for name in files:
        if name.startswith("libnvrtc-builtins.so"):
            ctypes.CDLL(str(files[name]))  # NVRTC opens it by its bare name
    return ctypes.CDLL(str(files["libnvrtc.so.13"]))
