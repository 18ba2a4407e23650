"""An adapter loads only on weights in the basis that it was trained in."""

import json
import os
import shutil

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import load_adapters

from mlx_hadamard import InputError, load
from support.adapters import write_adapter
from support.models import TOKENS, edited, stock
from support.oracle import assert_close, distance

UNFOLDED = ["self_attn.q_proj", "mlp.down_proj"]


def ours(folder):
    return load(folder)[0]


def assert_refused(folder, adapter, loaders=(ours,)):
    with pytest.raises(InputError, match="rotated otherwise"):
        load(folder, adapter_path=adapter)
    for loader in loaders:
        with pytest.raises(ValueError, match="rotated otherwise|trained_on_"):
            load_adapters(loader(folder), adapter)
        with pytest.raises(ValueError, match="rotated otherwise"):
            loader(folder).load_weights(str(adapter / "adapters.safetensors"), strict=False)


@pytest.mark.parametrize(("rotation", "loaders"), [("fused", [ours]), ("online", [ours, stock])])
def test_it_loads_only_on_the_model_that_it_fits(source, converted, tmp_path, rotation, loaders):
    folder = converted(source(), rotation=rotation)
    write_adapter(tmp_path / "source", source())
    write_adapter(tmp_path / "seed", converted(source(), rotation=rotation, seed=1))
    write_adapter(tmp_path / "absent", source(), model=str(tmp_path / "no/such/folder"))
    write_adapter(tmp_path / "unnamed", source(), model=None)
    for name in "source", "seed", "absent", "unnamed":
        assert_refused(folder, tmp_path / name, loaders)
    wanted = write_adapter(tmp_path / "own", shutil.copytree(folder, tmp_path / "moved"))
    for loader in loaders:
        assert_close(load_adapters(loader(folder), tmp_path / "own")(TOKENS), wanted, 1e-3)
    for other in source(), converted(source(), rotation="none"):
        assert_refused(other, tmp_path / "own")


def test_a_mark_ties_it_to_the_weights_and_not_to_a_path(source, converted, tmp_path):
    folder = converted(source())
    wanted = write_adapter(tmp_path / "own", folder, model="gone")
    model = load_adapters(stock(folder), tmp_path / "own")
    assert_close(model(TOKENS), wanted, 1e-3)
    model.load_weights(tree_flatten(model.trainable_parameters()), strict=False)
    write_adapter(tmp_path / "renamed", source(), model=str(folder))
    assert_refused(folder, tmp_path / "renamed", [stock])
    with pytest.raises(ValueError, match="trained_on_"):
        load_adapters(stock(source()), tmp_path / "own")


@pytest.mark.parametrize("later", [{"rotation": "fused", "seed": 1}, {}, {"rotation": "none"}])
def test_a_model_that_took_the_place_of_its_own_does_not_count(source, converted, tmp_path, later):
    place, adapter = tmp_path / "model", tmp_path / "adapter"
    shutil.copytree(converted(source(), rotation="fused"), place)
    write_adapter(adapter, place, UNFOLDED)
    trained = (adapter / "adapters.safetensors").stat().st_mtime
    shutil.copytree(converted(source(), **later), place, dirs_exist_ok=True)
    os.utime(place / "model.safetensors", (trained + 1, trained + 1))
    assert_refused(place, adapter)


def test_a_refusal_gives_the_line_that_vouches_for_it(source, converted, tmp_path):
    folder, described = converted(source(), rotation="fused"), tmp_path / "a/adapter_config.json"
    wanted = write_adapter(tmp_path / "a", folder, model="gone")
    with pytest.raises(InputError) as refusal:
        load(folder, adapter_path=tmp_path / "a")
    line = str(refusal.value).partition(", add ")[2].partition(" to its")[0]
    described.write_text(json.dumps(json.loads(described.read_text()) | json.loads(f"{{{line}}}")))
    assert_close(load(folder, adapter_path=tmp_path / "a")[0](TOKENS), wanted, 1e-3)
    assert_refused(converted(source(), rotation="fused", seed=1), tmp_path / "a")


@pytest.mark.parametrize(("kind", "keys"), [("llama", UNFOLDED), ("qwen3_5", None)])
def test_the_sources_fits_the_layers_that_online_does_not_fold(
    source, converted, tmp_path, kind, keys
):
    folder = converted(source(kind), quantize=False)
    wanted = write_adapter(tmp_path / "source", source(kind), keys)
    write_adapter(tmp_path / "fused", converted(source(kind), rotation="fused"), keys)
    for loader in ours, stock:
        assert distance(loader(folder)(TOKENS), wanted) > 0.01
        assert_close(load_adapters(loader(folder), tmp_path / "source")(TOKENS), wanted, 1e-3)
    assert_refused(folder, tmp_path / "fused", [ours, stock])


def test_whole_matrices_of_the_source_fit_no_rotated_model(source, converted, tmp_path):
    name, adapter = "language_model.model.layers.1.mlp.up_proj.weight", tmp_path / "full"
    write_adapter(adapter, source("qwen3_5"), fine_tune_type="full")
    mx.save_safetensors(str(adapter / "adapters.safetensors"), {name: mx.zeros((192, 128))})
    assert_refused(converted(source("qwen3_5"), quantize=False), adapter, [ours, stock])


def test_a_checkpoint_that_marks_no_adapter_takes_its_own(source, converted, tmp_path):
    folder = edited(
        converted(source()), tmp_path / "old", config=lambda c: c["hadamard"].pop("folded")
    )
    wanted = write_adapter(tmp_path / "own", folder)
    assert not any("trained_on" in k for k in mx.load(str(tmp_path / "own/adapters.safetensors")))
    assert_close(load(folder, adapter_path=tmp_path / "own")[0](TOKENS), wanted, 1e-3)
    write_adapter(tmp_path / "source", source())
    assert_refused(folder, tmp_path / "source")
