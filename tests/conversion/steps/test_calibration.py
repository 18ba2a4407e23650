import copy
import itertools
import json
import re
import shutil
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import dbrx
from mlx_lm.utils import save_model

from mlx_hadamard import convert, kernels, load
from mlx_hadamard.conversion.arguments import fitted
from mlx_hadamard.conversion.calibrate import openings, steering, topics
from mlx_hadamard.conversion.calibrate.corpus import (
    Corpus,
    load_or_compute_corpus,
    with_enough_text,
)
from mlx_hadamard.conversion.calibrate.layerwise import visit_stages
from mlx_hadamard.conversion.calibrate.statistics import Moments, RoutedInputs
from mlx_hadamard.conversion.job import Job
from mlx_hadamard.conversion.journal import Journal
from mlx_hadamard.conversion.notes import Notes
from mlx_hadamard.conversion.recipe import make_calibration, make_target
from mlx_hadamard.conversion.rotation.groups import Group
from mlx_hadamard.conversion.rotation.stage import rotate_stage
from mlx_hadamard.conversion.solve.plan import matrices
from mlx_hadamard.conversion.source.opening import open_source
from mlx_hadamard.models.hooks import hooked
from mlx_hadamard.progress import silent
from mlx_hadamard.ranks import ONE_RANK
from mlx_hadamard.rotate.rows import as_array
from support import oracle
from support.models import mean_kl, stock
from support.oracle import assert_close, normal, wide
from support.seeded import CHAT_TEMPLATE, write_tokenizer


def job_for(folder, text=None, tokens=1024, effort="fast", rotation="online"):
    unset = dict.fromkeys(("bits", "group_size", "bpw", "act_bits", "dtype"))
    target = make_target(quantize=True, mode="affine", rotation=rotation, seed=0, **unset)
    calibration = make_calibration(text=text, tokens=tokens, effort=effort, target=target)
    opened = open_source(folder, Notes())
    job = Job(
        original=opened,
        source=opened,
        calibration=calibration,
        target=target,
        notes=Notes(),
        ranks=ONE_RANK,
        progress=silent,
    )
    return fitted(job)


def calibrated(folder, text, tokens, effort="fast"):
    return load_or_compute_corpus(
        job_for(folder, text, tokens, effort), Journal(None, "", ONE_RANK)
    )


def test_sampled_text_follows_the_model_and_half_of_it_opens_a_chat(source):
    windows = calibrated(source(), None, 4096).calibration
    assert windows.shape == (32, 128) and (windows[:, 0] == 2).sum() in (16, 17, 15)
    windows = windows.reshape(8, 4, 128)[:, :2].reshape(16, 128)  # those without a topic
    assert (windows[:, 0] == 2).tolist() == [False, True] * 8
    log_p = oracle.log_softmax(load(source())[0](mx.array(windows[:, :-1])))
    loss, entropy = (
        -np.take_along_axis(log_p, windows[:, 1:, None], -1),
        -(np.exp(log_p) * log_p).sum(-1),
    )
    assert loss.mean() == pytest.approx(entropy.mean(), rel=0.03)
    assert entropy.mean() < 0.95 * np.log(260)


def test_every_topic_opens_a_window_and_errands_come_with_their_tools(source, tmp_path):
    folder = shutil.copytree(source(), tmp_path / "in")
    template = "{% for x in tools or [] %}[{{ x.function.name }}]{% endfor %}" + CHAT_TEMPLATE
    (folder / "chat_template.jinja").write_text(template)
    opened = open_source(folder, Notes())
    windows = openings.open_windows(opened, (260, 512), np.random.default_rng(0), False)
    texts = {opened.tokenizer.decode(x[x != openings.FREE].tolist()) for x in windows}
    tools = dict.fromkeys(topics.ERRANDS, "[get_weather][search][run_python]")
    asked = {f"{tools.get(x, '')}<|user|>{x}</s><|assistant|>" for x in topics.QUESTIONS}
    assert asked <= texts and all(any(x.endswith(y) for x in texts) for y in topics.DOCUMENTS)


def test_an_openings_experts_are_those_that_its_tokens_pick(source):
    opened, texts = open_source(source("mixtral"), Notes()), [[9, 80, 33], list(range(40, 60))]
    found, model = steering.routed_counts(opened, texts), opened.checkpoint.plain_model()
    for text, counts in zip(texts, found, strict=True):
        picks = []

        def routed(call, x, picks=picks):
            picks.append(np.argsort(-wide(logits := call(x))[0])[:, :2])
            return logits

        with hooked((layer.block_sparse_moe.gate, routed) for layer in model.layers):
            model(mx.array([text]))
        wanted = np.concatenate([np.bincount(x.ravel(), minlength=4) for x in picks])
        np.testing.assert_allclose(counts * len(text), wanted)


def test_steering_evens_out_the_experts_and_leaves_no_opening_out():
    counts = np.array([[1.0, 1, 0]] * 9 + [[0, 1, 1]])
    chosen = list(itertools.islice(steering.steered(counts), 20))
    assert set(chosen) == set(range(10)) and counts[chosen].sum(axis=0).min() >= 9


@pytest.mark.parametrize(
    ("gpu", "experts", "limit", "tokens"),
    [
        (False, 4, None, 30720),
        (False, 200, None, 61440),
        (True, 4, None, 131072),
        (True, 4, 10**9, 65536),
        (True, 4, 10**6, 30720),
    ],
)
def test_the_amount_of_text_follows_the_device_and_the_model(
    source, monkeypatch, gpu, experts, limit, tokens
):
    job = job_for(source("mixtral"), tokens=None, effort="default")
    layout = job.source.layout
    shapes = {p: (experts, *x[1:]) if x[2:] else x for p, x in layout.shapes.items()}
    opened = replace(job.source, layout=replace(layout, shapes=shapes))
    monkeypatch.setattr(kernels, "on_cpu", lambda: not gpu)
    monkeypatch.setattr(kernels, "usable_memory", lambda: limit or 10**12)
    monkeypatch.setattr(kernels, "compute_dtype", lambda _: mx.bfloat16)
    assert with_enough_text(job.calibration, opened).tokens == tokens
    asked = job_for(source("mixtral"), tokens=30720, effort="default").calibration
    assert with_enough_text(asked, opened).tokens == 30720


def test_a_token_counts_as_often_as_its_weight_says():
    x, weights = normal(3, 20, 16), np.random.default_rng(0).integers(1, 4, (3, 20))
    moments = Moments()
    moments.weights = weights.astype(np.float32)
    for window in x:
        moments.add(window)
    repeated = wide(x).reshape(60, 16).repeat(weights.ravel(), axis=0)
    off_diagonal = 1 - np.eye(16)
    assert_close(
        moments.hessian() * mx.array(off_diagonal), repeated.T @ repeated / 68 * off_diagonal
    )


@pytest.mark.parametrize("rotation", ["none", "online"])
@pytest.mark.filterwarnings("ignore")
def test_an_expert_without_text_is_no_worse_than_stock_rounding(source, tmp_path, rotation):
    folder, settings = source("mixtral"), dict(rotation=rotation, effort="fast")
    (text := tmp_path / "text.txt").write_text("a" * 64)
    made = convert(folder, tmp_path / "out", calibration=text, **settings)
    ours, exact = (x.layers[0].block_sparse_moe for x in (load(made.path)[0], stock(folder)))
    unseen = set(map(int, re.findall(r"layers\.0\.\S* expert (\d)", " ".join(made.notes))))
    assert unseen
    for expert in unseen:
        x, index = normal(200, 1, 128), mx.full((200, 1), expert)
        rounded = copy.deepcopy(exact.switch_mlp)
        for stack in rounded.gate_proj, rounded.up_proj, rounded.down_proj:
            stack.weight = mx.dequantize(*mx.quantize(stack.weight))
        wanted = exact.switch_mlp(x[:, 0], index)
        errors = [oracle.distance(f(x[:, 0], index), wanted) for f in (ours.switch_mlp, rounded)]
        assert errors[0] < errors[1]


def test_a_short_file_is_reported_and_still_holds_text_back(source, text):
    with pytest.warns(UserWarning, match="gives only"):
        result = calibrated(source(), text, 100_000)
    assert len(result.held_out) and not {bytes(w) for w in result.held_out} & {
        bytes(w) for w in result.calibration
    }


@pytest.mark.parametrize("kind", [Moments, RoutedInputs])
def test_a_rotated_stream_is_shrunk_and_damped_in_the_channels_that_it_had(kind):
    x, chosen = normal(2, 30, 1, 1, 16) * mx.array([10] + [1] * 15), mx.zeros((2, 30, 1), mx.int32)
    q = np.linalg.qr(np.random.default_rng(0).normal(size=(16, 16)))[0]
    plain, rotated = kind(), kind(rotation=mx.array(q, mx.float32))
    plain.add(x, chosen)
    rotated.add(mx.array(wide(x) @ q, mx.float32), chosen)
    before, after = (wide(Group(("a",), each).hessian(range(1))) for each in (plain, rotated))
    assert_close((q @ after @ q.T)[..., 1:, 1:], before[..., 1:, 1:], 1e-2)


def test_each_expert_gets_the_hessian_of_its_own_tokens():
    x, chosen = normal(2, 30, 1, 1, 16), np.random.default_rng(0).integers(0, 3, (2, 30, 1))
    routed, alone = RoutedInputs(), Moments()
    routed.add(x, mx.array(chosen))
    rows = wide(x).reshape(60, 16)[chosen.ravel() == 1]
    alone.add(mx.array(rows))
    off_diagonal, wanted = 1 - np.eye(16), rows.T @ rows / (len(rows) + 8)
    first, _, unseen = routed.hessians(range(1, 4))
    for hessian in first, alone.hessian():
        assert_close(hessian * mx.array(off_diagonal), wanted * off_diagonal)
    energy = np.square(wide(x)).reshape(60, 16).mean(axis=0)
    assert_close(unseen, np.diag(energy + 4 * np.median(energy)))


def test_an_expert_that_is_a_layer_of_its_own_may_never_be_called(tmp_path):
    config = dict(
        model_type="dbrx", vocab_size=260, d_model=64, n_layers=2, n_heads=4, max_seq_len=128,
        attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0),
        ffn_config=dict(ffn_hidden_size=64, moe_num_experts=16, moe_top_k=1),
    )  # fmt: skip
    mx.random.seed(0)
    model, folder = dbrx.Model(dbrx.ModelArgs.from_dict(config)), tmp_path / "in"
    save_model(folder, model)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    (tmp_path / "text.txt").write_text("a" * 64)  # one token, so one expert in each layer
    with pytest.warns(UserWarning):
        convert(folder, tmp_path / "out", quantize=False, calibration=tmp_path / "text.txt")
    assert mean_kl(model, load(tmp_path / "out")[0]) < 1e-8


def test_fewer_tokens_than_columns_are_no_worse_than_plain_rounding(source, converted):
    exact, plain = load(source("qwen2"))[0], load(source("qwen2"))[0]
    mx.eval(plain.parameters())
    for _, layer in plain.named_modules():
        if "weight" in layer and layer.weight.ndim == 2:
            layer.weight = mx.dequantize(*mx.quantize(layer.weight))
    ours = load(converted(source("qwen2"), calibration_tokens=16))[0]
    assert mean_kl(exact, ours) < mean_kl(exact, plain)


def test_best_validates_on_windows_that_nothing_else_uses(source):
    default, best = (
        Corpus(*(part.tolist() for part in calibrated(source(), None, 1024, effort)))
        for effort in ("default", "best")
    )
    assert best[:2] == default[:2] and best.refitting[:4] == best.calibration
    apart = best.held_out + best.validation + best.training + best.refitting
    assert len(set(map(tuple, apart))) == len(apart) == 3 * len(best.calibration + best.held_out)


@pytest.mark.parametrize("rotation", ["online", "fused"])
def test_one_measured_stage_can_be_rotated_twice(source, rotation):
    job, runs = job_for(source("qwen2"), rotation=rotation), []

    def visit(stage):
        for _ in range(2):
            groups = rotate_stage(stage, matrices(stage, Notes()), job)
            runs.append(
                {name: wide(as_array(x)) for each in groups for name, x in each.tensors.items()}
            )

    visit_stages(job.source, np.arange(64).reshape(2, 32), visit, progress=silent)
    assert len(runs) == 6 and all(runs)
    np.testing.assert_equal(runs[::2], runs[1::2])


def test_experts_are_damped_so_that_other_text_fares_better():
    """Few channels are active at a time, as at a gated MLP's output, and other text has others."""
    rng = np.random.default_rng(0)
    seen, other = (
        rng.normal(size=(n, 64)) * rng.normal(size=(n, 64)) * np.exp(rng.normal(0, 0.7, 64))
        for n in (256, 4096)
    )
    routed, dense = RoutedInputs(), Moments()
    for each in routed, dense:
        each.add(mx.array(seen, mx.float32)[:, None], mx.zeros(256, mx.int32))

    def error(statistics):  # of GPTQ with an ideal code, on the other text
        h = wide(Group(("a",), statistics).hessian(range(1))).reshape(64, 64)
        return np.exp(np.linalg.slogdet(h)[1] / 64) * np.trace(np.linalg.solve(h, other.T @ other))

    assert error(routed) < 0.9 * error(dense)
