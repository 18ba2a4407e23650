"""Every private or undocumented name of mlx and mlx-lm that this package relies on.

A patch release may move any of them. Each is looked up here once, so that a missing one is an
error that says so, and not a wrong result later. Two read MLX's C++ objects. Those are tried out
first, and have a slower way where they fail.
"""

import copy
import ctypes
import functools
import importlib
import inspect
import types
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Any

import mlx.core as mx
from mlx_lm.models import cache

_WORD = ctypes.sizeof(ctypes.c_size_t)
_KNOWN_LAYOUTS = ("0.32.5",)  # releases of MLX whose source was read for `is_tracer`
_IS_TRACER = "_ZNK3mlx4core5array9is_tracerEv"


def _lacking(what: str) -> RuntimeError:
    return RuntimeError(
        f"mlx-hadamard needs {what}, which mlx-lm {metadata.version('mlx-lm')} lacks. "
        "Upgrade mlx-hadamard, or install mlx-lm 0.32.2."
    )


def _member(owner: object, name: str) -> Any:
    if not hasattr(owner, name):
        raise _lacking(
            f"{owner.__name__ if inspect.ismodule(owner) else type(owner).__name__}.{name}"
        )
    return getattr(owner, name)


def _function(module: str, name: str) -> Callable[..., Any]:
    """Its module is imported on the first call."""
    return lambda *args, **kwargs: _member(importlib.import_module(f"mlx_lm.{module}"), name)(
        *args, **kwargs
    )


def _attribute(name: str) -> Callable[[object], Any]:
    return lambda owner: _member(owner, name)


BaseCache: Any = _member(cache, "_BaseCache")
CACHE_SLOT = "_idx"  # where a sliding or a batch's cache writes next
for _example in (
    cache.RotatingKVCache(1),
    cache.BatchKVCache([0]),
    cache.BatchRotatingKVCache(1, [0]),
):
    _member(_example, CACHE_SLOT)

byte_decoder = _function("tokenizer_utils", "_byte_decoder")
convert_chat = _function("server", "convert_chat")
decode_tagged_floats = _function("utils", "_decode_tagged_floats")
encode_tagged_floats = _function("utils", "_encode_tagged_floats")
tokenizer_defaults = _function("utils", "_tokenizer_defaults")

chat_template_function = _attribute("_chat_template")  # of a `TokenizerWrapper`
inner_tokenizer = _attribute("_tokenizer")
rope_periods = _attribute("_freqs")


def slope_and_limit(activation: object) -> tuple[float, float]:
    """Of gpt-oss's experts."""
    return _member(activation, "_alpha"), _member(activation, "_limit")


def register_cache(kind: type) -> None:
    """`load_prompt_cache` looks for a saved cache's class among those of its own module."""
    setattr(cache, kind.__name__, kind)


def rebound(function: Any, **names: Any) -> Any:
    """A copy of one of mlx-lm's functions that finds these objects under the global `names`."""
    code, scope = function.__code__, function.__globals__ | names
    if unused := names.keys() - set(code.co_names):
        raise _lacking(f"a {function.__name__} that calls {min(unused)}")
    changed = types.FunctionType(code, scope, None, function.__defaults__, function.__closure__)
    changed.__kwdefaults__ = function.__kwdefaults__
    return changed


def _word(x: mx.array, offset: int) -> ctypes.c_size_t:
    return ctypes.c_size_t.from_address(id(x) + offset)


@functools.cache
def _identity_offset() -> int | None:
    """Of the word in an array's object that copies share, and that an edit changes."""
    edited = mx.zeros(2)
    kept, same = copy.copy(edited), copy.copy(edited)
    edited[0] = 1
    for at in range(object.__basicsize__, mx.array.__basicsize__ - _WORD + 1, _WORD):
        if _word(kept, at).value == _word(same, at).value != _word(edited, at).value:
            return at
    warnings.warn(
        "The fast path is off: it does not know this mlx. Upgrade mlx-hadamard.", stacklevel=1
    )
    return None


def knows_array_identity() -> bool:
    return _identity_offset() is not None


def identity_view(x: mx.array) -> ctypes.c_size_t:
    """A live view of `array_identity`, for as long as `x` lives."""
    offset = _identity_offset()
    assert offset is not None
    return _word(x, offset)


def array_identity(x: mx.array) -> int | None:
    """An edit in place, such as `x[0] = 0`, keeps the Python object and points it at a new array
    inside MLX. This is that pointer. It is used again only once no copy of the array is left."""
    offset = _identity_offset()
    return None if offset is None else ctypes.c_size_t.from_address(id(x) + offset).value


def library() -> ctypes.CDLL:
    """MLX's extension. A symbol is also looked for in what it links, such as NVRTC."""
    return ctypes.CDLL(mx.__file__)


def is_tracer() -> Callable[[], bool] | None:
    """The C++ method `array::is_tracer()`, on an array for which it says whether MLX is tracing."""
    if mx.__version__ not in _KNOWN_LAYOUTS:  # type: ignore[attr-defined]
        return None
    if (method := getattr(ctypes.PyDLL(mx.__file__), _IS_TRACER, None)) is None:
        return None
    method.restype = ctypes.c_bool
    # An array points to its description. In one that is all ones, the tracer flag is set.
    description = ctypes.create_string_buffer(b"\x01" * 4096)
    return functools.partial(method, ctypes.pointer(ctypes.pointer(description)))
