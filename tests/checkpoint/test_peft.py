"""PEFT adapters, against what PEFT gave for them when `checks/adapters.py --record` ran."""

import functools
import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from mlx_hadamard import InputError, convert, kernels, load
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.checkpoint.peft import algebra
from mlx_hadamard.checkpoint.vision import load_with_tower
from support import seeded
from support.models import config_of, edited, stock, weights_of
from support.recorded.adapters import RECORD, values, write_adapter, write_base
from support.recorded.sources import TOKENS, log_probabilities

CASES = json.loads(RECORD.read_text())
QUICK = dict(effort="fast", calibration_tokens=16, quantize=False)
QUERY = "model.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
PAIR = {A: [1, 8, 128], B: [2, 128, 8]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return functools.cache(lambda name: write_base(name, tmp_path_factory.mktemp("base") / "tiny"))


@pytest.fixture
def adapter(base, tmp_path):
    def write(name, beside=False):
        case, folder = CASES[name], tmp_path / "tuned"
        if beside:
            shutil.copytree(base(case["base"]), folder)
        named = "/home/someone/gone" if beside else base(case["base"])
        return write_adapter(folder, named, case["settings"], case["layout"])

    return write


def assert_as_peft(model, name):
    found = log_probabilities(model(mx.array(TOKENS)))
    np.testing.assert_allclose(found, CASES[name]["expected"], atol=3e-4)


@pytest.mark.parametrize("name", CASES)
def test_an_adapter_is_merged_as_peft_runs_it(adapter, monkeypatch, name):
    monkeypatch.setattr(algebra, "_VALUES_AT_ONCE", 9000)
    assert_as_peft(Checkpoint.open(adapter(name)).model(), name)


@pytest.mark.parametrize(
    ("name", "beside", "rotation", "tied"),
    [
        ("rslora and patterns", True, "online", True),
        ("resized, saved head", False, "fused", False),
        ("saved embedding, kept tied", False, "none", True),
    ],
)
def test_a_conversion_holds_the_adapter(adapter, tmp_path, name, beside, rotation, tied):
    folder, output = adapter(name, beside), tmp_path / "out"
    assert convert(folder, output, rotation=rotation, dry_run=True, **QUICK).bytes == pytest.approx(
        convert(folder, output, rotation=rotation, **QUICK).bytes, rel=0.01
    )
    assert_as_peft(stock(output), name)
    assert config_of(output)["tie_word_embeddings"] == tied and not list(output.glob("adapter*"))
    card = (output / "README.md").read_text()
    assert "PEFT LoRA, merged into" in card and str(tmp_path.parent) not in card


def test_an_fp8_base_is_unpacked_first(source, tmp_path):
    name = f"{QUERY}.weight"
    codes = {name: mx.full((128, 128), 0x40, mx.uint8), f"{name}_scale_inv": mx.array(0.25)}
    stated = {"quantization_config": {"quant_method": "fp8"}}
    old = edited(source(), tmp_path / "base", lambda x: x.update(codes), lambda x: x.update(stated))
    found = Checkpoint.open(write_adapter(tmp_path / "tuned", old, {}, PAIR)).tensors()[name]
    np.testing.assert_allclose(found, 0.5 + values(B, *PAIR[B]) @ values(A, *PAIR[A]), atol=1e-6)


def test_nothing_is_merged_until_it_is_used(source, tmp_path):
    folder = write_adapter(tmp_path / "tuned", source(), {}, PAIR)
    before = mx.get_active_memory()
    tensors = Checkpoint.open(folder).tensors()
    assert mx.get_active_memory() - before < tensors[f"{QUERY}.weight"].nbytes / 4


@pytest.mark.skipif(not kernels.on_cpu(), reason="a GPU computes in bfloat16")
def test_an_update_below_the_bases_precision_is_not_rounded_away(source, tmp_path):
    old, name = source(dtype="bfloat16"), f"{QUERY}.weight"
    folder = write_adapter(tmp_path / "tuned", old, {"lora_alpha": 0.08}, PAIR)
    update = Checkpoint.open(folder).tensors()[name] - weights_of(old)[name]
    np.testing.assert_allclose(update, 0.01 * values(B, *PAIR[B]) @ values(A, *PAIR[A]), atol=1e-6)


@pytest.mark.parametrize("whole", [True, False], ids=["a tokenizer", "a template"])
def test_the_adapters_own_tokenizer_goes_first(source, tmp_path, whole):
    old = edited(source(), tmp_path / "base")
    (old / "added_tokens.json").write_text("{}")
    folder = write_adapter(tmp_path / "tuned", old, {}, PAIR)
    if whole:
        seeded.write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("tuned")
    (folder / "generation_config.json").write_text('{"eos_token_id": [1, 3]}')
    (folder / "config.json").write_text('{"model_type": "what a trainer left"}')
    convert(folder, tmp_path / "out", **QUICK)
    for tokenizer in load(folder)[1], load(tmp_path / "out")[1]:
        assert (tokenizer.chat_template, tokenizer.eos_token_ids) == ("tuned", {1, 3})
    assert (tmp_path / "out/added_tokens.json").exists() != whole


def test_a_conversion_starts_afresh_if_the_adapter_has_changed(adapter, source, tmp_path):
    def stop(stage, done, total):
        if stage == "Scoring":
            raise KeyboardInterrupt

    folder = adapter("dora")
    with pytest.raises(KeyboardInterrupt):
        convert(folder, tmp_path / "out", progress=stop, **QUICK)
    convert(adapter("orthogonal"), tmp_path / "out", **QUICK)
    assert_as_peft(load(tmp_path / "out")[0], "orthogonal")


def test_a_conversion_keeps_the_bases_dtype(source, tmp_path):
    folder = write_adapter(tmp_path / "tuned", source(dtype="bfloat16"), {}, PAIR)
    convert(folder, tmp_path / "out", rotation="none", **QUICK)
    assert {x.dtype for x in weights_of(tmp_path / "out").values()} == {mx.bfloat16}


def test_a_tower_is_merged_too_and_never_runs_without_its_adapter(wrapper, tmp_path):
    old, layer = wrapper("idefics3"), "vision_model.encoder.layers.0.mlp.fc1"
    weight = weights_of(old)[f"model.{layer}.weight"]
    a, b = [1, 8, weight.shape[1]], [2, weight.shape[0], 8]
    layout = {f"model.{layer}.lora_A.weight": a, f"model.{layer}.lora_B.weight": b}
    folder = write_adapter(tmp_path / "tuned", old, {}, layout)
    convert(folder, tmp_path / "out", rotation="fused", **QUICK)
    update = weights_of(tmp_path / "out")[f"{layer}.weight"] - weight
    np.testing.assert_allclose(update, values(B, *b) @ values(A, *a), atol=1e-6)
    with pytest.raises(InputError, match="without the adapter"):
        load_with_tower(Checkpoint.open(folder))


def test_the_base_is_never_the_output(source, tmp_path):
    old = edited(source(), tmp_path / "base")
    with pytest.raises(InputError, match="is or holds"):
        convert(write_adapter(tmp_path / "tuned", old, {}, PAIR), old, overwrite=True, **QUICK)


@pytest.mark.parametrize(
    ("said", "settings", "layout"),
    [
        ("peft_type 'IA3'", dict(peft_type="IA3"), PAIR),
        ("task_type 'SEQ_CLS'", dict(task_type="SEQ_CLS"), PAIR),
        ("init_lora_weights 'pissa'", dict(init_lora_weights="pissa"), PAIR),
        ("layer_replication", dict(layer_replication=[[0, 2], [1, 2]]), PAIR),
        ("alora_invocation_tokens", dict(alora_invocation_tokens=[5]), PAIR),
        ("use_something_new", dict(use_something_new=True), PAIR),
        ("lora_alpha cannot be '16'", dict(lora_alpha="16"), PAIR),
        ("no regular expression", dict(rank_pattern={"(": 2}), PAIR),
        ("neither a folder here", dict(base_model_name_or_path="/gone/for/good"), PAIR),
        ("neither a folder here", dict(base_model_name_or_path=None), PAIR),
        ("has shape", dict(r=4), PAIR),
        ("has shape", {}, PAIR | {B: [2, 64, 8]}),
        ("has shape", {}, {"model.norm.weight": [1, 64]}),
        ("lacks lora_B", {}, {A: PAIR[A]}),
        ("no lora_magnitude_vector", dict(use_dora=True), PAIR),
        ("no use for", {}, PAIR | {f"{QUERY}.lora_magnitude_vector": [3, 128]}),
        ("no use for", {}, PAIR | {f"{QUERY}.base_layer.lora_A.weight": PAIR[A]}),
        ("q_proj.bias, which the base lacks", {}, PAIR | {f"{QUERY}.lora_B.bias": [3, 128]}),
        ("score.weight, which the base lacks", {}, PAIR | {"score.weight": [3, 2, 128]}),
        ("layers.7", {}, {name.replace("0", "7"): entry for name, entry in PAIR.items()}),
        ("no tensors", {}, {}),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(source, tmp_path, said, settings, layout):
    with pytest.raises(InputError, match=said):
        load(write_adapter(tmp_path / "tuned", source(), settings, layout))


def test_a_pickled_adapter_beside_weights_is_refused_but_mlx_lms_is_left_alone(source, tmp_path):
    folder = write_adapter(edited(source(), tmp_path / "in"), source(), {}, PAIR)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(InputError, match="adapter_model.bin are never opened"):
        load(folder)
    (folder / "adapter_model.bin").rename(folder / "adapters.safetensors")
    (folder / "adapter_config.json").write_text('{"fine_tune_type": "lora"}')
    assert Checkpoint.open(folder).adapter is None


def test_a_base_that_is_not_the_original_is_refused(source, converted, tmp_path):
    mlx_lm.convert(str(source()), str(tmp_path / "packed"), quantize=True)
    tuned = write_adapter(edited(source(), tmp_path / "in"), source(), {}, PAIR | {A: [9, 8, 128]})
    stacks = CASES["gpt_oss"]
    for said, base, settings, layout in [
        ("packed by MLX", tmp_path / "packed", {}, PAIR),
        ("is rotated", converted(source(), quantize=False), {}, PAIR),
        ("another adapter of its own", tuned, {}, PAIR),
        ("has packed", source("gpt_oss"), stacks["settings"], stacks["layout"]),
    ]:
        with pytest.raises(InputError, match=said):
            load(write_adapter(tmp_path / "tuned", base, settings, layout))
