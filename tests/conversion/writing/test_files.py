import json
import shutil

import mlx.core as mx
import mlx_lm
import pytest

from mlx_hadamard import InputError, convert, load
from mlx_hadamard.checkpoint.files import read_weights
from mlx_hadamard.conversion.write import shards
from support.models import config_of, edited, mean_kl, stock, weights_of

QUICK = dict(effort="fast", calibration_tokens=32)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def sharded(source, folder):
    edited(source, folder)
    weights, names = weights_of(source), {}
    (folder / "model.safetensors").unlink()
    for part in 0, 1:
        name, keys = f"model-0000{part + 1}-of-00002.safetensors", sorted(weights)[part::2]
        mx.save_safetensors(str(folder / name), {key: weights[key] for key in keys})
        names |= dict.fromkeys(keys, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


def test_shards_symlinks_accents_and_tilde_give_the_same_weights(source, tmp_path, monkeypatch):
    links = tmp_path / "my modèle"
    links.mkdir()
    for path in sharded(source(), tmp_path / "blobs").iterdir():
        (links / path.name).symlink_to(path)
    monkeypatch.setenv("HOME", str(tmp_path))
    convert("~/my modèle", "~/new [é]/out", **QUICK)
    convert(source(), tmp_path / "plain", **QUICK)
    convert(source(), tmp_path / "other", seed=1, **QUICK)
    found, same, other = (
        contents(tmp_path / n)["model.safetensors"] for n in ("new [é]/out", "plain", "other")
    )
    assert found == same != other
    assert not any(path.is_symlink() for path in (tmp_path / "new [é]/out").iterdir())


def stale(folder, *names):
    index = {"weight_map": {f"tensor{n}": name for n, name in enumerate(names)}}
    (folder / INDEX).write_text(json.dumps(index))
    return folder


def test_whole_weights_are_read_past_what_older_ones_left(source, tmp_path):
    older = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    folders = [
        stale(edited(source(), tmp_path / "single"), *older),
        stale(sharded(source(), tmp_path / "shards"), *older),
        stale(sharded(source(), tmp_path / "split"), "model.safetensors"),
        sharded(source("qwen2"), tmp_path / "both"),
    ]
    shutil.copy(source("qwen2") / "model.safetensors", folders[1] / older[2])
    shutil.copy(source() / "model.safetensors", folders[3])  # transformers reads this one first
    wanted = weights_of(source())
    for folder in folders:
        found = read_weights(folder)
        assert found.keys() == wanted.keys()
        assert all(mx.array_equal(found[name], wanted[name]) for name in wanted)
    assert convert(folders[0], tmp_path / "out", bits=8, **QUICK).kl < 1e-3
    shutil.copy(source() / "model.safetensors", folders[2] / "model-00001-of-00001.safetensors")
    with pytest.raises(InputError, match="several sets of weights"):
        read_weights(folders[2])


def test_a_link_into_the_hubs_cache_names_its_model(source, tmp_path):
    snapshot = edited(source(), tmp_path / "hub/models--them--tiny-1B/snapshots" / ("0" * 40))
    (tmp_path / "link").symlink_to(snapshot)
    convert(tmp_path / "link", tmp_path / "out", **QUICK)
    card = (tmp_path / "out/README.md").read_text()
    assert "base_model: them/tiny-1B" in card and "# them/tiny-1B for MLX" in card


def test_the_result_says_what_was_written(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 50_000)
    folder = edited(source(dtype="bfloat16"), tmp_path / "<b>[x](y)")
    (folder / "LICENSE").write_text("terms")
    result = convert(folder, tmp_path / "out", **QUICK)
    files, weights = contents(tmp_path / "out"), weights_of(tmp_path / "out")
    index = json.loads(files["model.safetensors.index.json"])["weight_map"]
    assert index.keys() == weights.keys() and len(set(index.values())) == 3
    assert result.bytes == sum(len(files[name]) for name in set(index.values()))
    assert result.bits_per_weight == 8 * result.bytes / sum(
        x.size for x in weights_of(folder).values()
    )
    assert 0.3 < result.kl / mean_kl(load(folder)[0], load(tmp_path / "out")[0]) < 3
    assert weights["model.embed_tokens.scales"].dtype == mx.bfloat16
    assert (
        files["LICENSE"] == b"terms"
        and files["chat_template.jinja"] == contents(folder)["chat_template.jinja"]
    )
    card = files["README.md"].decode()
    assert f"{result.kl:.4f}" in card and not any(x in card for x in ("<b>", "[x]", str(tmp_path)))


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def only(name):
    def damage(folder):
        for path in folder.iterdir():
            if name != "pytorch_model.bin" or path.name != "config.json":
                path.unlink()
        (folder / name).write_text("{}")

    return damage


SECOND, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
DAMAGE = {
    f"{SECOND} is missing": lambda folder: (folder / SECOND).unlink(),
    f"{SECOND} is cut off": rewrite(SECOND, lambda data: data[:-100]),
    f"{SECOND} is a Git LFS pointer": rewrite(
        SECOND, lambda _: b"version https://git-lfs.github.com/spec/v1"
    ),
    "outside the folder": rewrite(
        INDEX, lambda data: data.replace(b'"model-00002', b'"../model-00002')
    ),
    "Pickles": only("pytorch_model.bin"),
    "holds GGUF": only("model.gguf"),
    "LoRA adapter": only("adapter_config.json"),
    "decoder-only": rewrite("config.json", lambda data: data.replace(b'"llama"', b'"bert"')),
    "not valid JSON": rewrite("config.json", lambda data: data[:-5]),
    "config.json implies": rewrite("config.json", lambda data: data.replace(b"192", b"256")),
    "quantized with gptq": rewrite(
        "config.json", lambda data: b'{"quantization_config": {"quant_method": "gptq"},' + data[1:]
    ),
    "tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_source_that_cannot_be_read_is_refused_by_name(source, tmp_path, said):
    DAMAGE[said](sharded(source(), tmp_path / "in"))
    with pytest.raises(InputError, match=said):
        convert(tmp_path / "in", tmp_path / "out", **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_weight_that_is_not_finite_is_named(source, tmp_path, value):
    def spoil(weights):
        weights["model.layers.1.mlp.up_proj.weight"][3, 5] = float(value)

    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        convert(edited(source(), tmp_path / "in", spoil), tmp_path / "out", **QUICK)


def test_an_mlx_quantized_source_is_unpacked_with_a_warning(source, tmp_path):
    mlx_lm.convert(str(source(rope_theta=500.0)), str(tmp_path / "in"), quantize=True, q_bits=8)
    with pytest.warns(UserWarning, match="quantized already"):
        convert(tmp_path / "in", tmp_path / "out", quantize=False, **QUICK)
    assert mean_kl(stock(tmp_path / "in"), stock(tmp_path / "out")) < 1e-8
    assert "quantization" not in config_of(tmp_path / "out")


def test_a_rotated_source_is_refused(source, converted, tmp_path):
    with pytest.raises(InputError, match="rotated already"):
        convert(converted(source()), tmp_path / "out", **QUICK)


def test_a_weight_that_the_architecture_reads_itself_is_left_alone(source, tmp_path):
    folder = source("seed_oss", head_dim=32, rope_theta=500.0, tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="reads their weights itself: model.embed_tokens"):
        result = convert(folder, tmp_path / "out", bits=8, **QUICK)
    assert result.kl < 1e-3


def test_a_tokenizers_own_code_runs_only_when_trusted(source, text, tmp_path, cli, monkeypatch):
    modules = str(tmp_path / "modules")  # which goes on `sys.path`
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    folder, mark = edited(source(), tmp_path / "in"), tmp_path / "ran"
    (folder / "own.py").write_text(
        "from transformers import PreTrainedTokenizerFast\n"
        "from .helper import NEEDED\n"
        f"open({str(mark)!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    for name in "helper.py", "tokenize_customers.py":
        (folder / name).write_text("NEEDED = 1")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    quick = "convert", folder, "--calibration", text, "--calibration-tokens", 64, "-o"
    cli(*quick, tmp_path / "untrusted")
    assert not mark.exists()
    assert cli(*quick, tmp_path / "out", "--trust-remote-code")[0] == 0 and mark.exists()
    assert load(tmp_path / "out", trust_remote_code=True)[1].encode("a")
    assert not (tmp_path / "out/tokenize_customers.py").exists()
