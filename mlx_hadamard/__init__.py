"""Hadamard-rotated quantization of language models for MLX.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

from . import macos  # noqa: F401
from .conversion.api import convert
from .engine.api import load
from .errors import InputError
from .evaluate.comparison import compare
from .evaluate.perplexity import perplexity
from .rotate.hadamard import hadamard_transform
from .version import __version__

__all__ = [
    "InputError",
    "__version__",
    "compare",
    "convert",
    "hadamard_transform",
    "load",
    "perplexity",
]
