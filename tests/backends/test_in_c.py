"""The CPU's lowering on packed formats. tests/program has it on every family's dense weights."""

import sys
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_hadamard import kernels, load
from mlx_hadamard.backends.cpu import layers
from mlx_hadamard.kernels.cpu import library
from mlx_hadamard.models.compiling import program_of
from mlx_hadamard.program import interpreter, ops
from support import seeded
from support.oracle import assert_close, normal, wide

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not kernels.on_cpu(), reason="Linux CPU")
TOKENS = mx.arange(5, 5 + 3 * 14).reshape(3, 14)


def only_in_c(model, monkeypatch, tokens=TOKENS):
    """The logits after the first 9 tokens."""
    model(tokens[:, :9], cache=(cache := make_prompt_cache(model)))
    with monkeypatch.context() as patch:
        patch.setattr(interpreter, "before_mixer", lambda *_: pytest.fail("Python ran a layer"))
        return mx.concatenate(
            [model(x, cache=cache) for x in mx.split(tokens[:, 9:], [1, 4], 1)], 1
        )


@pytest.fixture
def three_threads():
    """Some experts then get a thread each, and the others share theirs."""
    library.load().mh_set_threads(3)
    yield
    library.load().mh_set_threads(library.thread_count())


@pytest.mark.parametrize("name", seeded.PROGRAMS)
def test_every_family_decodes_in_c(tmp_path, monkeypatch, name):
    model = load(seeded.write_program(tmp_path / "tiny", name))[0]
    assert_close(only_in_c(model, monkeypatch), wide(model(TOKENS)[:, 9:]), 1e-4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {}),
        ("qwen3_5_moe", dict(mode="trellis", bits=3)),
        ("gpt_oss", dict(rotation="online")),
    ],
)
def test_packed_experts_compute_what_mlx_does(
    source, converted, monkeypatch, three_threads, kind, settings
):
    model = load(converted(source(kind), **settings))[0]
    for tokens in TOKENS, TOKENS[:1]:
        with kernels.reference_only():
            mx.eval(wanted := model(tokens)[:, 9:])
        assert_close(only_in_c(model, monkeypatch, tokens), wide(wanted), 1e-3)


def test_a_stream_that_is_not_finite_gives_logits_that_are_not(source):
    model = load(source("qwen3_5_moe"))[0]
    model(TOKENS, cache=(cache := make_prompt_cache(model)))
    broken = mx.full((3, 1, 128), mx.nan)
    assert mx.isnan(model(TOKENS[:, :1], cache=cache, input_embeddings=broken)).all()


def test_a_layer_whose_sizes_do_not_fit_is_left_to_python(source):
    layer = program_of(load(source("qwen3_moe"))[0]).layers[-1]
    assert layers.lower(layer, 128, 0) and not layers.lower(layer, 64, 0)

    def one_expert_less(op):
        if not isinstance(op, ops.Experts):
            return op
        return replace(op, up=replace(op.up, matrix=op.up.matrix.rows(slice(1, None))))

    short = tuple(x._replace(op=one_expert_less(x.op)) for x in layer.instructions)
    assert not layers.lower(replace(layer, instructions=short), 128, 0)


def test_a_slice_of_a_joined_stack_is_read_where_it_lies():
    joined = normal(3, 8, 4)
    assert layers._by_expert(joined[:, 4:])[1] == 8 * 4 * 4
    assert layers._by_expert(joined[:, ::2])[1] == 4 * 4 * 4  # its rows lie apart, so it is copied


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("length", [1, 2, 70])
def test_the_delta_rule_is_that_of_the_chunks(three_threads, length, apart):
    rule = kernels.DeltaRule(
        key_heads=2, key_size=20, taps=normal(80 + 6 * 12, 4, 1), log_rates=3 * normal(6),
        step_biases=normal(6, seed=1), norm=kernels.Norm(normal(12), 1e-6),
    )  # fmt: skip
    whole, states = normal(2, length, 236), [normal(*x) for x in rule.state_shapes(2)]
    arguments = rule, *states, *(mx.split(whole, [224, 230], axis=2) if apart else [whole])
    found, wanted = (
        kernels.backend().delta_rule(*arguments),
        kernels.token_ops.delta_rule(*arguments),
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, wide(theirs), 1e-4)
