"""A user wraps, patches or replaces a module. It must be called, and see what mlx-lm's would."""

import contextlib
import copy
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_unflatten

from mlx_hadamard import load
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.models.compiling import language_model, program_of
from support.models import TOKENS, cached_logits
from support.oracle import assert_close, distance

FEW = TOKENS[:1, :6]


def shifting(call, seen, only=None):
    def patched(self, x, *args, **kwargs):
        y = call(self, x, *args, **kwargs)
        if only is not None and self is not only:
            return y
        first, *rest = y if isinstance(y, tuple) else [y]
        seen.extend((x, first))
        return (2 * first + 1, *rest) if rest else 2 * first + 1

    return patched


@contextlib.contextmanager
def wrapped(body, path, module, seen):
    class Wrapper(nn.Module):
        __call__ = shifting(lambda self, *args, **kwargs: self.inner(*args, **kwargs), seen)

    wrapper = Wrapper()
    wrapper.inner = module
    vars(wrapper).update(vars(module) | vars(wrapper))  # such as `use_sliding`
    body.update_modules(tree_unflatten([(path, wrapper)]))
    yield
    body.update_modules(tree_unflatten([(path, module)]))


@contextlib.contextmanager
def subclassed(body, path, module, seen):
    kind = type(module)
    module.__class__ = type("Own", (kind,), {"__call__": shifting(kind.__call__, seen)})
    yield
    module.__class__ = kind


def patched(body, path, module, seen):
    kind = type(module)
    return mock.patch.object(kind, "__call__", shifting(kind.__call__, seen, module))


def patched_in_mlx(body, path, module, seen):
    kind = next(x for x in type(module).__mro__ if x.__module__.startswith(("mlx.", "mlx_lm.")))
    return mock.patch.object(kind, "__call__", shifting(kind.__call__, seen, module))


@pytest.mark.parametrize("change", [wrapped, subclassed, patched, patched_in_mlx])
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("llama", "layers.0"),
        ("llama", "layers.0.self_attn"),
        ("llama", "layers.1.self_attn.k_proj"),
        ("llama", "layers.0.mlp.down_proj"),
        ("llama", "layers.0.input_layernorm"),
        ("llama", "norm"),
        ("qwen3_5_moe", "layers.0.linear_attn.in_proj_z"),
        ("qwen3_5_moe", "layers.0.mlp.switch_mlp.up_proj"),
        ("qwen3_moe", "layers.1.mlp.gate"),
        ("qwen3_moe", "layers.1.mlp.switch_mlp.down_proj"),
        ("gemma4_text", "layers.1"),
        ("gemma4_text", "layers.3.self_attn.o_proj"),
    ],
)
def test_it_sees_the_real_values_in_prefill_and_decoding(source, kind, path, change):
    model, plain = load(source(kind))[0], Checkpoint.open(source(kind)).plain_model()
    before, seen = cached_logits(model, FEW, 3), []
    for each in model, plain:
        body = language_model(each).model
        with change(body, path, dict(body.named_modules())[path], own := []):
            own.append(cached_logits(each, FEW, 3))
        seen.append(own)
    assert len(seen[1]) == 2 * 4 + 1 and distance(before, seen[1][-1]) > 1e-3
    for ours, theirs in zip(*seen, strict=True):
        assert_close(ours, theirs, 1e-4)
    assert_close(cached_logits(model, FEW, 3), before, 1e-6)
    assert all(layer.traceable for layer in program_of(model).layers)


def test_a_patch_from_before_loading_counts(source):
    plain = Checkpoint.open(source()).plain_model()
    kind = type(plain.layers[0].mlp)
    with mock.patch.object(kind, "__call__", shifting(kind.__call__, [])):
        model, wanted = load(source())[0], plain(FEW)
        assert_close(cached_logits(model, FEW, 3), wanted, 1e-4)
    assert distance(model(FEW), wanted) > 0.01 and program_of(model)


@pytest.mark.parametrize("order", [[0], [1, 0], [0, 1, 1]])
def test_layers_that_are_dropped_moved_or_repeated(source, order):
    model, plain = load(source())[0], Checkpoint.open(source()).plain_model()
    for each in model, plain:
        each.layers[:] = [each.layers[at] for at in order]
    assert_close(cached_logits(model, FEW, 3), plain(FEW), 1e-4)


def test_a_cache_that_layers_were_run_on_by_hand_leaves_its_copy_alone(source):
    model = load(source())[0]
    cache = model.make_cache()
    for piece in FEW[:, :2], FEW[:, 2:3]:
        model(piece, cache=cache)
    for at in 3, 4:
        mx.eval(model.model(FEW[:, at : at + 1], cache))
    saved = copy.deepcopy(cache)
    for layer in cache:
        layer.trim(2)
    model(TOKENS[1:, :1], cache=cache)
    assert_close(model(FEW[:, 5:], cache=saved), model(FEW)[:, 5:], 1e-4)
