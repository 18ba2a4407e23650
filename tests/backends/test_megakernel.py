"""Decoding with one CUDA launch a step, on a GPU or through the shim."""

import collections
import copy
import gc
import re
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import BatchKVCache, make_prompt_cache, trim_prompt_cache

from mlx_hadamard import kernels, load
from mlx_hadamard.backends.cuda import megakernel, step
from mlx_hadamard.backends.cuda.bindings import Bindings
from mlx_hadamard.backends.cuda.megakernel import Megakernel
from mlx_hadamard.cache.packed import RotatedKVCache
from mlx_hadamard.cache.rewinding import Snapshot
from mlx_hadamard.kernels.gpu import cuda
from mlx_hadamard.kernels.gpu.jit import Launch
from mlx_hadamard.kernels.gpu.tensor_cores import routed
from mlx_hadamard.models import layers
from mlx_hadamard.models.hooks import hooked
from mlx_hadamard.program.pools import pooled
from support import seeded
from support.models import TOKENS, stock
from support.oracle import distance


@pytest.fixture
def pair(request, source, converted, monkeypatch):
    """Gives a model on the kernels, and what runs it plainly in float32."""

    def make(kind="llama", rotation="online", bpw=None, **changes):
        budget = {"bpw": bpw} if bpw else {}
        folder = converted(source(kind, **changes), dtype="float16", rotation=rotation, **budget)
        exact = stock(folder)
        exact.set_dtype(mx.float32)
        request.getfixturevalue("on_cuda")
        monkeypatch.setattr(layers, "_widen", lambda *_: None)
        return load(folder)[0], exact

    return make


@pytest.fixture
def launches(monkeypatch):
    """The number of layers in each megakernel that has run."""
    counts, run = [], step._through_megakernel

    def counted(layers, x, whole=True):
        if (y := run(layers, x, whole)) is not None:
            counts.append(len(layers) if whole else "attention")
        return y

    monkeypatch.setattr(step, "_through_megakernel", counted)
    return counts


def prompted(model, tokens, cache=None):
    cache = cache or make_prompt_cache(model)
    with kernels.reference_only():  # the shim is slow
        model(tokens, cache=cache)
    return cache


def stepped(model, tokens, cache):
    steps = [model(tokens[:, i : i + 1], cache=cache) for i in range(tokens.shape[1])]
    return mx.concatenate(steps, axis=1)


def close(found, wanted):
    return max(distance(found[:, i], wanted[:, i]) for i in range(wanted.shape[1])) < 0.02


KINDS = [
    *((kind, {}) for kind in ("qwen3", "gemma2", "gpt_neox", "ministral3", "qwen3_moe")),
    *((kind, {}) for kind in ("qwen3_5_moe", "gemma4_text", "gpt_oss")),
    seeded.PROGRAMS["gemma4 with experts"],
]


@pytest.mark.parametrize(("kind", "changes"), KINDS)
def test_logits_equal_those_of_float32(pair, launches, kind, changes):
    (model, exact), tokens = pair(kind, **changes), TOKENS[:1, :18]
    found = stepped(model, tokens[:, 15:], prompted(model, tokens[:, :15]))
    assert close(found, exact(tokens)[:, 15:])
    assert launches == 3 * [len(model.layers)]


@pytest.mark.parametrize(("kind", "count"), [("qwen3", 8), ("qwen3_5_moe", 3)])
def test_a_step_of_several_tokens_is_one_launch_and_can_be_taken_back_in_part(
    pair, launches, kind, count
):
    (model, exact), tokens = pair(kind), TOKENS[:1, : 8 + count + 1]
    cache, wanted = prompted(model, tokens[:, :7]), exact(tokens)
    snapshot = Snapshot(cache, count)
    guessed = mx.concatenate([tokens[:, 7:9], TOKENS[1:, : count - 2]], axis=1)
    assert close(model(guessed, cache=cache)[:, :2], wanted[:, 7:9])
    assert snapshot.rewind(count, count - 2) == count - 2
    assert close(model(tokens[:, 9:], cache=cache), wanted[:, 9:])
    assert launches == 2 * [len(model.layers)]


@pytest.mark.parametrize(("kind", "changes"), KINDS)
def test_that_comparison_would_show_any_dropped_gain(source, converted, kind, changes):
    """Each kind of gain becomes 1 in all layers, but only for the tokens that are decoded."""
    model, tokens = stock(converted(source(kind, **changes), dtype="float16")), TOKENS[:1, :18]
    model.set_dtype(mx.float32)
    cache, gains = prompted(model, tokens[:, :15]), collections.defaultdict(list)
    for name, x in (parameters := tree_flatten(model.parameters())):
        found = re.fullmatch(r".*\.\d+\.(.*(weight|scale|scalar))", name)
        if found and x.ndim == 1:
            gains[found[1]].append((name, mx.ones_like(x) - (kind == "gemma2")))
    wanted = model(tokens[:, 15:], cache=copy.deepcopy(cache))
    assert len(gains) > 1
    for name, dropped in gains.items():
        model.load_weights([*(dict(parameters) | dict(dropped)).items()])
        assert not close(model(tokens[:, 15:], cache=copy.deepcopy(cache)), wanted), name


@pytest.mark.parametrize("prompt", [5, 11])
def test_a_sliding_window_fills_and_turns_without_disturbing_a_copy(pair, prompt):
    (model, exact), tokens = pair("gemma3_text", sliding_window=7), TOKENS[:1, : prompt + 4]
    cache, wanted = prompted(model, tokens[:, :prompt]), exact(tokens)[:, prompt:]
    assert close(stepped(model, tokens[:, prompt:-1], cache), wanted[:, :-1])
    saved = copy.deepcopy(cache)
    stepped(model, TOKENS[1:, :2], cache)
    assert close(stepped(model, tokens[:, -1:], saved), wanted[:, -1:])


def test_a_long_context_in_parts_and_past_a_growth_of_the_cache(pair, launches, monkeypatch):
    (model, exact), tokens = pair("qwen3"), mx.tile(TOKENS[:1], (1, 11))[:, :258]
    monkeypatch.setattr(cuda, "multiprocessors", lambda: 7)
    found = stepped(model, tokens[:, 254:], prompted(model, tokens[:, :254]))
    assert close(found, exact(tokens)[:, 254:])
    assert launches == [2] * 4


@pytest.fixture
def kernels_run(on_cuda, monkeypatch):
    """The files of the launches that run by themselves, and the waves of each new megakernel."""
    files, waves, alone, ordered = [], [], Launch.kernel, megakernel.in_waves

    def noting(launch):
        return lambda **given: files.append(launch.file) or alone(launch)(**given)

    monkeypatch.setattr(Launch, "kernel", noting)
    monkeypatch.setattr(megakernel, "in_waves", lambda *x: waves.append(ordered(*x)) or waves[-1])
    return files, waves


def test_a_step_is_the_embedding_and_one_launch_until_the_head_is_hooked(pair, request):
    (model, exact), tokens = pair("qwen3_moe"), TOKENS[:1, :10]
    (files, waves), cache = request.getfixturevalue("kernels_run"), prompted(model, tokens[:, :7])
    stepped(model, tokens[:, 7:8], cache)
    assert [len(wave) for wave in waves[0]][-8:] == [1, 1, 1, 1, 1, 2, 1, 1]  # gate beside up
    files.clear()
    stepped(model, tokens[:, 8:9], cache)
    assert files == ["embed.cu"]
    layer = model.get("lm_head") or model.model.embed_tokens
    with hooked([(layer, lambda call, x: -call(x))]):
        assert close(stepped(model, tokens[:, 9:], cache), -exact(tokens)[:, 9:])


@pytest.mark.parametrize("bpw", [None, 4.0])
def test_a_layers_weights_are_one_input_until_one_of_them_changes(pair, monkeypatch, bpw):
    (model, exact), tokens, made = pair("qwen3_moe", bpw=bpw), TOKENS[:1, :8], []
    monkeypatch.setattr(step, "Megakernel", lambda *x: made.append(Megakernel(*x)) or made[-1])

    def inputs_of_a_right_step(model):
        found = stepped(model, tokens[:, 7:], prompted(model, tokens[:, :7]))
        assert close(found, exact(tokens)[:, 7:])
        return len(made[-1]._constants)

    few = inputs_of_a_right_step(model)
    assert inputs_of_a_right_step(copy.deepcopy(model)) == few
    for each in model, exact:
        each.layers[0].input_layernorm.weight *= -1  # in place, and a pool has only a copy
    assert inputs_of_a_right_step(model) >= few + 20 * len(model.layers)


def test_pooled_matrices_share_the_pools_memory_and_keep_their_values():
    def arrays():
        words = mx.arange(3 << 18, dtype=mx.uint32).reshape(3, 4, -1)
        return [mx.arange(5).astype(mx.float16), words, mx.arange(21.0).reshape(3, 7).T]

    mx.eval(given := arrays())
    before, pool = mx.get_active_memory(), pooled(given)
    assert mx.get_active_memory() - before < 1 << 16
    for (x, start), wanted in zip(pool.members, arrays(), strict=True):
        stored = pool.whole[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
        assert start % 256 == 0 and mx.array_equal(x, wanted) and mx.array_equal(stored, wanted)


def test_experts_that_one_thread_group_cannot_sum_run_in_turn(pair, launches, monkeypatch):
    model, exact = pair("qwen3_moe")
    monkeypatch.setattr(routed, "summed_up", lambda *_: None)
    found = stepped(model, TOKENS[:1, 7:8], prompted(model, TOKENS[:1, :7]))
    assert launches == [len(model.layers)] and close(found, exact(TOKENS[:1, :8])[:, 7:])


def test_a_step_leaves_no_cycle_that_would_hold_its_arrays(pair):
    model, _ = pair("qwen3")
    stepped(model, TOKENS[:1, 7:8], cache := prompted(model, TOKENS[:1, :7]))
    gc.collect()
    gc.disable()
    try:
        stepped(model, TOKENS[:1, 8:9], cache)
        assert not any(isinstance(x, Bindings) for x in gc.get_objects())
    finally:
        gc.enable()


def test_a_batch_of_unequal_lengths(pair, launches):
    model, exact = pair("qwen3")
    cache = prompted(model, TOKENS[:, :8], [BatchKVCache([0, 3]) for _ in model.layers])
    found = stepped(model, TOKENS[:, 8:11], cache)
    assert close(found[:1], exact(TOKENS[:1, :11])[:, 8:])
    assert close(found[1:], exact(TOKENS[1:, 3:11])[:, 5:])
    assert launches == [2] * 3 and cache[0].offset.tolist() == [11, 8]


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss"])  # mlx-lm's code reads the second's prompts
def test_copies_and_trims_of_a_cache(pair, kind):
    (model, exact), tokens, other = pair(kind, sliding_window=64), TOKENS[:1, :13], TOKENS[1:, :2]
    cache, wanted = prompted(model, tokens[:, :7]), exact(tokens)
    stepped(model, tokens[:, 7:9], cache)
    fork = copy.deepcopy(cache)
    stepped(model, other, fork)
    assert close(stepped(model, tokens[:, 9:10], cache), wanted[:, 9:10])
    prompted(model, tokens[:, 10:12], cache)
    saved = copy.deepcopy(cache)
    trim_prompt_cache(cache, 2)  # back to where the last step in place ended
    stepped(model, other, cache)
    assert close(stepped(model, tokens[:, 12:], saved), wanted[:, 12:])


@pytest.mark.parametrize("prompt", [109, 173, 301])  # it then starts a segment, or must grow
def test_a_packed_cache_takes_its_tokens_in_place(pair, launches, prompt):
    (model, _), tokens = pair("qwen3"), mx.tile(TOKENS[:1], (1, 13))[:, : prompt + 5]
    cache = prompted(model, tokens[:, :prompt], [RotatedKVCache(8, 4) for _ in model.layers])
    other, before = copy.deepcopy(cache), cache[0].sides[0].length
    with kernels.reference_only():
        wanted = stepped(model, tokens[:, prompt:], other)
    assert close(stepped(model, tokens[:, prompt:-1], cache), wanted[:, :-1])
    fork = copy.deepcopy(cache)
    assert close(stepped(model, tokens[:, -1:], cache), wanted[:, -1:])
    stepped(model, TOKENS[1:, :1], fork)
    assert launches == [2] * 6 and cache[0].sides[0].length == before + 32
    for ours, theirs in zip(cache[0].sides, other[0].sides, strict=True):
        new = (kernels.unpack_tokens(side, before, before + 32) for side in (ours, theirs))
        assert distance(*new) < 0.02 and distance(ours.precise, theirs.precise) < 0.005


def test_a_packed_cache_packs_twice_in_the_same_buffers(pair):
    (model, _), tokens = pair("qwen3", num_hidden_layers=1), mx.tile(TOKENS[:1], (1, 5))[:, :113]
    cache = prompted(model, tokens[:, :78], [RotatedKVCache(8, 4)])
    other = copy.deepcopy(cache)
    with kernels.reference_only():
        wanted = stepped(model, tokens[:, 78:], other)
    assert close(stepped(model, tokens[:, 78:], cache), wanted)
    for ours, theirs in zip(cache[0].sides, other[0].sides, strict=True):
        assert ours.length == theirs.length == 96
        assert distance(*(kernels.unpack_tokens(side, 32, 96) for side in (ours, theirs))) < 0.02


def test_in_float32_only_attention_is_a_megakernel(source, launches, request):
    exact, tokens = stock(source("gemma4_text")), TOKENS[:1, :11]
    request.getfixturevalue("on_cuda")
    model = load(source("gemma4_text"))[0]
    found = stepped(model, tokens[:, 7:], prompted(model, tokens[:, :7]))
    assert distance(found, exact(tokens)[:, 7:]) < 1e-3
    assert launches == ["attention"] * 8


@pytest.mark.parametrize(("kind", "changes", "row"), [(*KINDS[5], 0), (*KINDS[-1], 1)])
def test_prefill_of_few_and_of_sorted_tokens_on_the_kernels(pair, monkeypatch, kind, changes, row):
    """In Gemma's other row, two experts tie for one token within float16's rounding."""

    def in_float32(x, w, gather=mx.gather_mm, **chosen):
        return gather(x.astype(mx.float32), w.astype(mx.float32), **chosen).astype(x.dtype)

    if kernels.on_cpu():  # where MLX has it for no other dtype
        monkeypatch.setattr(mx, "gather_mm", in_float32)
    (model, exact), tokens = pair(kind, **changes), mx.tile(TOKENS[row], (1, 2))[:, :38]
    cache = make_prompt_cache(model)
    found = mx.concatenate([model(x, cache=cache) for x in mx.split(tokens, [5], axis=1)], axis=1)
    assert distance(found, exact(tokens)) < 0.02


def test_a_prompt_starts_no_layer_that_only_its_logits_need(pair, monkeypatch):
    (model, _), streams, started = pair("gemma4_text"), [], []
    cache, run = make_prompt_cache(model), step.run_layer
    monkeypatch.setattr(step, "run_layer", lambda call, x: streams.append(x) or run(call, x))
    monkeypatch.setattr(mx, "async_eval", started.append)
    model(TOKENS[:1, :9], cache=cache)
    assert len(streams) == len(model.layers) > len(cache)
    assert [*map(id, started)] == [*map(id, streams[: len(cache)])]


def test_experts_that_stay_in_mxfp4_join_the_launch(pair, launches):
    model, exact = pair("gpt_oss", rotation="none")
    assert model.layers[0].mlp.experts.up_proj.mode == "mxfp4"
    found = stepped(model, TOKENS[:1, 6:8], prompted(model, TOKENS[:1, :6]))
    assert launches == [len(model.layers)] * 2 and close(found, exact(TOKENS[:1, :8])[:, 6:])


def test_a_copy_of_a_packed_cache_packs_into_buffers_of_its_own(pair):
    (model, _), tokens = pair("qwen3"), mx.tile(TOKENS[:1], (1, 5))[:, :110]
    cache = prompted(model, tokens, [RotatedKVCache(8, 4) for _ in model.layers])
    fork, before = copy.deepcopy(cache), cache[0].sides[0].length
    fork[0].sides = [replace(side, precise=-side.precise) for side in fork[0].sides]
    stepped(model, TOKENS[:1, :2], cache)
    mx.eval(packed := kernels.unpack_tokens(cache[0].sides[0], before, before + 32))
    stepped(model, TOKENS[:1, :2], fork)
    own, other = (kernels.unpack_tokens(x[0].sides[0], before, before + 32) for x in (cache, fork))
    assert mx.array_equal(own, packed) and distance(other, packed) > 0.5


def test_a_budgeted_mixture_with_hot_rows_in_its_head(pair, launches):
    (model, exact), tokens = pair("qwen3_moe", bpw=4.0), TOKENS[:1, :10]
    assert "hot_rows" in model.get("lm_head", model.model.embed_tokens)
    cache = prompted(model, tokens[:, :7])
    found = [model(x, cache=cache) for x in mx.split(tokens[:, 7:], [1], axis=1)]
    assert close(mx.concatenate(found, axis=1), exact(tokens)[:, 7:]) and launches == [2, 2]
