import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import dbrx
from mlx_lm.utils import save_model

from mlx_hadamard import convert, load
from mlx_hadamard.conversion.arguments import fitted
from mlx_hadamard.conversion.calibrate.corpus import Corpus, load_or_compute_corpus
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
from mlx_hadamard.progress import silent
from mlx_hadamard.ranks import ONE_RANK
from mlx_hadamard.rotate.rows import as_array
from support import oracle
from support.models import mean_kl
from support.oracle import assert_close, normal, wide
from support.seeded import write_tokenizer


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
    windows = calibrated(source(), None, 2048).calibration
    assert windows.shape == (16, 128) and (windows[:, 0] == 2).tolist() == [False, True] * 8
    log_p = oracle.log_softmax(load(source())[0](mx.array(windows[:, :-1])))
    loss, entropy = (
        -np.take_along_axis(log_p, windows[:, 1:, None], -1),
        -(np.exp(log_p) * log_p).sum(-1),
    )
    assert loss.mean() == pytest.approx(
        entropy.mean(), rel=0.03
    ) and entropy.mean() < 0.95 * np.log(260)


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
    assert_close(unseen, np.diag(np.square(wide(x)).reshape(60, 16).mean(axis=0)))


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
