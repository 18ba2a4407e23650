import gc
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers
import mlx_lm
import numpy as np
import pytest
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_hadamard import InputError, convert, kernels, load
from mlx_hadamard.checkpoint.files import weight_bytes
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.conversion.calibrate import gradients
from mlx_hadamard.models.compiling import program_of
from mlx_hadamard.models.layers import KernelLinear
from support.models import (
    PROSE,
    TEXT,
    TOKENS,
    cached_logits,
    config_of,
    edited,
    mean_kl,
    stock,
    weights_of,
)
from support.oracle import assert_close, distance, kl

TRELLIS = dict(mode="trellis", bits=3)
DOWN, TABLE = "model.layers.0.mlp.down_proj", "model.embed_tokens"
OTHER_TEXT = mx.array([[4 + byte for byte in " ".join(TEXT.split(" ")[::-1]).encode()[:250]]])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def records_of(folder):
    return {record["path"]: record for record in config_of(folder)["hadamard"]["trellis"]}


def bits_of(folder, path):
    runs = np.array(records_of(folder)[path]["runs"])
    return np.average(runs[:, 1], weights=runs[:, 0]) / 2


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "gpt_neox", "qwen3_5_moe", "gemma4_text", "gpt_oss", "deepseek_v3"]
)
def test_codes_halve_affines_error_in_fewer_bytes_and_run_as_the_plain_layers_do(
    source, converted, kind
):
    folder = source(kind)
    outputs = converted(folder, mode="trellis", bits=4), converted(folder, bits=3, group_size=32)
    wanted, model = load(folder)[0](OTHER_TEXT), load(outputs[0])[0]
    # The median, since a token that goes to another expert outweighs all the rest.
    ours, affine = (np.median(kl(wanted, m(OTHER_TEXT))) for m in (model, load(outputs[1])[0]))
    assert ours < 0.5 * affine
    assert weight_bytes(outputs[0]) < weight_bytes(outputs[1])
    assert_close(cached_logits(model), Checkpoint.open(outputs[0]).plain_model()(TOKENS), 1e-4)


def test_each_bit_quarters_the_error(source, converted):
    folder = source(num_hidden_layers=1)
    models = [load(converted(folder, mode="trellis", bits=bits))[0] for bits in (2, 4, 7)]
    two, four, seven = (mean_kl(load(folder)[0], model) for model in models)
    assert 10 < two / four < 25 and 30 < four / seven < 100


@pytest.mark.parametrize(
    ("kind", "bpw", "effort"), [("llama", 2, "fast"), ("mixtral", 3.3, "default")]
)
def test_the_files_fill_the_budget_and_never_exceed_it(source, text, tmp_path, kind, bpw, effort):
    settings = dict(mode="trellis", effort=effort, calibration=text, calibration_tokens=256)
    result = convert(source(kind, "bfloat16"), tmp_path / "out", bpw=bpw, **settings)
    assert bpw - 0.15 < result.bits_per_weight <= bpw and not result.notes


def test_bits_go_to_the_layers_and_the_tokens_that_matter(source, converted, tmp_path):
    def quieten(weights):
        weights["model.layers.1.mlp.down_proj.weight"] *= 0.01

    folder = edited(source(vocab_size=1024), tmp_path / "in", quieten)
    output = converted(folder, mode="trellis", bpw=3.5, effort="default")
    assert bits_of(output, "model.layers.1.mlp.up_proj") + 1 < bits_of(
        output, "model.layers.0.mlp.up_proj"
    )
    model, tokenizer = load(output)
    lost = model.model.embed_tokens(mx.arange(1024)) - weights_of(folder)[f"{TABLE}.weight"]
    squares = np.square(np.array(lost)).mean(axis=1)
    assert squares[tokenizer.encode(" eti", add_special_tokens=False)].mean() < 0.3 * np.median(
        squares
    )
    assert [type(x.op).__name__ for x in program_of(model).layers[0].instructions].count(
        "Linear"
    ) == 4


def test_fast_takes_no_gradient(source, text, tmp_path, monkeypatch):
    monkeypatch.setattr(gradients, "backward_pass", None)
    settings = dict(mode="trellis", effort="fast", calibration=text, calibration_tokens=256)
    assert convert(source(), tmp_path / "out", bpw=4.5, **settings).kl < 0.02


def test_best_is_closer_than_default_on_unseen_prose(source, converted):
    folder = source(dtype="bfloat16")
    outputs = (converted(folder, mode="trellis", bits=2, effort=e) for e in ("default", "best"))
    original, tokenizer = load(folder)
    unseen = mx.array([tokenizer.encode(PROSE)])
    default, best = (mean_kl(original, load(each)[0], unseen) for each in outputs)
    assert best < 0.9 * default


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (dict(intermediate_size=100), "Left unquantized.*down_proj"),
        (dict(num_key_value_heads=1), "affine format, because no trellis band.*k_proj"),
    ],
)
def test_a_layer_that_no_band_fits_is_reported(source, text, tmp_path, changes, said):
    with pytest.warns(UserWarning, match=said):
        result = convert(
            source(**changes), tmp_path / "out", mode="trellis", effort="fast", calibration=text
        )
    assert result.kl < 0.02
    assert_close(cached_logits(load(tmp_path / "out")[0]), stock(tmp_path / "out")(TOKENS), 1e-4)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"rotation": "fused"}, "MLX itself cannot read trellis"),
        ({"group_size": 64}, "no groups"),
        ({"bits": 9}, "2, 3, 4, 5, 6, 7, 8"),
        ({"bits": 3, "bpw": 3}, "alone"),
    ],
)
def test_bad_settings_are_refused(source, tmp_path, settings, said):
    with pytest.raises(InputError, match=said):
        convert(source(), tmp_path / "out", mode="trellis", **settings)


def record(path, **changes):
    return lambda config: next(
        r for r in config["hadamard"]["trellis"] if r["path"] == path
    ).update(changes)


def tensor(name, change):
    return lambda weights: weights.update({name: change(weights[name])})


@pytest.mark.parametrize(
    ("weights", "config", "said"),
    [
        (None, record(DOWN, runs=[[3, 6, 12]]), DOWN),
        (None, record(DOWN, runs=[[2, 6, 17]]), DOWN),
        (None, record(DOWN, runs=[[2, 8, 12]]), DOWN),
        (None, record(DOWN, runs=[[2, 6.0, 12]]), DOWN),
        (None, record(DOWN, group_size=48), DOWN),
        (None, record(TABLE, mixed=True), TABLE),
        (None, record(TABLE, reordered=False), TABLE),
        (None, lambda config: config["hadamard"].pop("trellis"), "cell_scales"),
        (lambda weights: weights.pop(f"{DOWN}.cell_scales"), None, f"{DOWN}.cell_scales"),
        (tensor(f"{DOWN}.weight", lambda x: x.view(mx.float32)), None, "uint32"),
        (tensor(f"{DOWN}.output_scales", lambda x: x[1:]), None, "output_scales"),
        (tensor(f"{TABLE}.positions", lambda x: x + 1), None, "each row once"),
        (tensor(f"{TABLE}.positions", lambda x: x // 2), None, "each row once"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_name(
    source, converted, tmp_path, weights, config, said
):
    with pytest.raises(InputError, match=said):
        load(edited(converted(source(), **TRELLIS), tmp_path / "damaged", weights, config))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_mlx_lm_keeps_the_codes_packed_beside_this_package_and_else_unpacks(
    source, converted, monkeypatch, kind
):
    folder = converted(source(kind), **TRELLIS)
    wanted, beside = load(folder)[0](TOKENS), stock(folder)
    assert_close(cached_logits(beside), wanted, 1e-4)
    assert isinstance(beside.layers[0].self_attn.q_proj, KernelLinear)
    monkeypatch.setitem(sys.modules, "mlx_hadamard._in_mlx_lm", None)
    with pytest.warns(UserWarning, match="8-bit.*memory"):
        alone = stock(folder)
    assert alone.layers[0].self_attn.q_proj.bits == 8
    unpacking = np.median(kl(wanted, cached_logits(alone)))
    assert unpacking < 0.01 * np.median(kl(load(source(kind))[0](TOKENS), wanted))
    with pytest.raises(ValueError, match="trust"):
        mlx_lm.utils.load_model(folder)


def test_the_loaded_model_takes_the_memory_of_its_files(source, converted):
    folder = converted(
        source(hidden_size=256, intermediate_size=1024, num_hidden_layers=1), mode="trellis", bits=2
    )
    gc.collect()
    mx.synchronize()  # or a GPU would still hold what earlier work used
    before = mx.get_active_memory()
    model = Checkpoint.open(folder).model()
    mx.eval(cached_logits(model, TOKENS[:1], 22))
    mx.synchronize()
    assert (
        0.95
        < (mx.get_active_memory() - before) / (folder / "model.safetensors").stat().st_size
        < 1.15
    )


def test_batches_a_packed_cache_and_rounded_activations(source, converted):
    folder = converted(source(), **TRELLIS)
    model, tokenizer = load(folder)
    prompts = [tokenizer.encode(text) for text in ("Light falls on wide", "the", "stone")]
    together = mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=6).texts
    alone = [mlx_lm.generate(model, tokenizer, prompt, max_tokens=6) for prompt in prompts]
    assert [text.strip() for text in together] == [text.strip() for text in alone]
    long = mx.tile(TOKENS, (1, 3))
    assert 0 < distance(cached_logits(load(folder, kv_bits=8)[0], long, 66), model(long)) < 0.02
    exact, rounding = load(source())[0], load(converted(source(), act_bits=8, **TRELLIS))[0]
    assert distance(cached_logits(rounding), exact(TOKENS)) < 1.2 * distance(
        model(TOKENS), exact(TOKENS)
    )


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_lora_trains_and_says_why_it_cannot_be_fused(source, converted, kind):
    model = load(converted(source(kind), **TRELLIS))[0]
    before = model(TOKENS)
    mx.random.seed(0)
    linear_to_lora_layers(model.freeze(), 2, {"rank": 4, "scale": 5.0, "dropout": 0.0})
    assert_close(model(TOKENS), before, 1e-4)
    optimizer = mlx.optimizers.Adam(3e-3)

    def step():  # compiled, as in mlx-lm's trainer
        loss, gradients = nn.value_and_grad(
            model,
            lambda: nn.losses.cross_entropy(model(TOKENS[:, :-1]), TOKENS[:, 1:], reduction="mean"),
        )()
        optimizer.update(model, gradients)
        return loss

    state = [model.state, optimizer.state]
    compiled = mx.compile(step, inputs=state, outputs=state) if not kernels.on_cpu() else step
    losses = [compiled().item() for _ in range(6)]
    assert losses[-1] < losses[0] - 0.1 and distance(cached_logits(model), before) > 0.1
    with pytest.raises(ValueError, match="cannot be fused into trellis"):
        model.layers[0].self_attn.o_proj.fuse()
