"""`fused` folds what a trial proves, in any architecture, and nothing else."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import llama

from mlx_hadamard import InputError, convert
from mlx_hadamard.checkpoint.building import dense_weights
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.conversion.source.trace import trace
from mlx_hadamard.conversion.wiring.folds import Channels, Gain, Values
from mlx_hadamard.conversion.wiring.inference import infer_wiring
from support import seeded
from support.models import TOKENS, cached_logits, stock
from support.oracle import assert_close, distance
from support.small_configs import small_config

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ALL = {"stream", "norm before attention", "norm before MLP", "order", "up", "rotation", "values"}


def folds_in(folder):
    checkpoint = Checkpoint.open(folder)
    wiring = infer_wiring(checkpoint.config, trace(checkpoint.plain_model()))
    found = {"stream": wiring.stream}
    for fold in wiring.folds:
        match fold:
            case Gain(norm=norm) if "layernorm" in norm:
                found["norm before " + ("attention" if "input" in norm else "MLP")] = True
            case Channels():
                found |= {"order": True, "up": fold.linear_in_last}
            case Values():
                found |= {"rotation": fold.rotatable, "values": fold.scalable}
    return {name for name, holds in found.items() if holds}


def fused(folder, text, tmp_path, **settings):
    quick = dict(calibration=text, calibration_tokens=128)
    convert(folder, tmp_path / "out", quantize=False, rotation="fused", **quick, **settings)
    return stock(tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "lacking"),
    [
        ("llama", set()),
        ("phi3", set()),
        ("gpt_neox", {"up"}),
        ("gpt_oss", {"up"}),
        ("qwen3_5_moe", {"rotation"}),
        ("deepseek_v3", {"rotation", "values"}),
        ("gemma4_text", {"stream", "values"}),
    ],
)
def test_what_each_family_allows(source, kind, lacking):
    assert folds_in(source(kind)) == ALL - lacking


@pytest.mark.parametrize(
    "kind",
    ["granite", "granitemoe", "smollm3", "glm4_moe", "qwen3_next", "nanochat", "nemotron", "phi"],
)
def test_a_family_without_a_description_is_rotated(text, tmp_path, kind):
    folder = seeded.write_model(tmp_path / "in", small_config(kind))
    model, source = fused(folder, text, tmp_path), Checkpoint.open(folder).plain_model()
    assert_close(cached_logits(model), source(TOKENS), 1e-4)
    before, after = (dense_weights(each, mx.float32) for each in (source, model))
    table = next(name for name in before if name.endswith(("embed_tokens.weight", "wte.weight")))
    assert distance(after[table], before[table]) > 0.5


def mlp(function):
    return llama.MLP, "__call__", function


def block(function):
    def call(self, x, mask=None, cache=None):
        h = x + self.self_attn(self.input_layernorm(x), mask, cache)
        return function(self, h, self.post_attention_layernorm(h))

    return llama.TransformerBlock, "__call__", call


def attended(function, attend=llama.scaled_dot_product_attention):
    return llama, "scaled_dot_product_attention", lambda *a, **k: function(attend(*a, **k))


def gated(self, x):
    return nn.silu(self.gate_proj(x)) * self.up_proj(x)


def uneven(x):
    return x * mx.linspace(0.5, 1.5, x.shape[-1])


REWIRED = {
    "a clamped stream": (block(lambda b, h, y: mx.clip(h + b.mlp(y), -50, 50)), {"stream"}),
    "a gain on the stream": (block(lambda b, h, y: uneven(h) + b.mlp(y)), {"stream"}),
    # Some rotations leave the all-ones vector in place.
    "a constant in the stream": (block(lambda b, h, y: h + b.mlp(y) + 0.1), set()),
    "a norm that is added too": (
        block(lambda b, h, y: h + y + b.mlp(y)),
        {"stream", "norm before MLP"},
    ),
    "a gain that is read twice": (
        block(lambda b, h, y: h + b.mlp(y) * b.post_attention_layernorm.weight.mean()),
        {"stream", "norm before MLP"},
    ),
    "an activation after the norm": (
        block(lambda b, h, y: h + b.mlp(mx.tanh(y))),
        {"stream", "norm before MLP"},
    ),
    "a clamp in the MLP": (mlp(lambda m, x: m.down_proj(mx.clip(gated(m, x), -30, 30))), {"up"}),
    "shifted channels": (
        mlp(lambda m, x: m.down_proj(mx.roll(gated(m, x), 1, -1))),
        {"order", "up"},
    ),
    "gate and up swapped": (
        mlp(lambda m, x: m.down_proj(m.gate_proj(x) * nn.silu(m.up_proj(x)))),
        set(),
    ),
    "a gain on the heads": (attended(uneven), {"rotation"}),
    "normed heads": (attended(lambda x: mx.fast.rms_norm(x, None, 1e-6)), {"values"}),
    "heads in another order": (attended(lambda x: x[:, ::-1]), {"rotation", "values"}),
}


@pytest.mark.parametrize("name", REWIRED)
def test_only_the_fold_that_fails_is_left_out(source, text, tmp_path, monkeypatch, name):
    patch, lacking = REWIRED[name]
    monkeypatch.setattr(*patch)
    assert folds_in(source()) == ALL - lacking
    wanted = Checkpoint.open(source()).plain_model()(TOKENS)
    assert_close(fused(source(), text, tmp_path)(TOKENS), wanted, 1e-4)


def test_a_layer_that_only_a_longer_text_calls_is_not_forgotten(text, tmp_path):
    config = small_config("deepseek_v32") | {"index_topk": 8, "index_n_heads": 16}
    folder = seeded.write_model(tmp_path / "in", config)
    wanted = Checkpoint.open(folder).plain_model()(TOKENS)
    assert_close(fused(folder, text, tmp_path)(TOKENS), wanted, 1e-4)
    assert "weights_proj" in (tmp_path / "out/README.md").read_text()


def test_keeping_the_stream_keeps_the_hidden_states(source, text, tmp_path):
    before = Checkpoint.open(source("qwen2")).plain_model()
    after = fused(source("qwen2"), text, tmp_path, keep_stream=True)
    assert_close(after.model(TOKENS), before.model(TOKENS), 1e-4)
    assert mx.array_equal(after.lm_head.weight, before.lm_head.weight.astype(mx.float32))
    assert distance(*(x.layers[0].self_attn.o_proj.weight for x in (after, before))) > 0.5
    with pytest.raises(InputError, match="--keep-stream is for --rotation fused"):
        convert(source(), tmp_path / "online", keep_stream=True)


def test_a_trial_leaves_compiling_as_it_was(source):
    traces = []
    double = mx.compile(lambda x: traces.append(x) or 2 * x)
    folds_in(source())
    double(double(mx.array(1)))
    assert len(traces) == 1
