"""The hub's client reads its settings once, so these run in a process of their own."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub.utils import filter_repo_objects

from mlx_hadamard import load
from mlx_hadamard.checkpoint.files import TEMPLATE_FOLDER, locate
from support import hub
from support.models import edited, mean_kl
from support.recorded.adapters import write_adapter

TEMPLATE = f"{TEMPLATE_FOLDER}/rag.jinja"
UNRELATED = {"notes.txt": b"a", "models/100/adapters.safetensors": b"b", "fp16/config.json": b"c"}


def contents(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def online(source, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("hub")
    model = shutil.copytree(source(), scratch / "source")
    (model / TEMPLATE).parent.mkdir()
    (model / TEMPLATE).write_text("{{ messages[0].content }}")
    with hub.running() as server, hub.client(server, scratch) as convert:
        server.hosted |= contents(source())
        yield server, convert, model


@pytest.fixture(scope="module")
def published(online, source, converted):
    """The output's folder, after it replaced older models both there and on the hub."""
    server, convert, model = online
    folder = shutil.copytree(converted(source()), model.parent / "published")
    (folder / "private.txt").write_text("stays here")
    older = "model-00001-of-00002.safetensors", "tekken.json", f"{TEMPLATE_FOLDER}/a.jinja"
    server.files |= dict.fromkeys(older, b"an older model") | UNRELATED
    assert "error" not in convert(model, folder, upload_repo="me/model", overwrite=True)
    return folder


def test_an_upload_holds_the_new_model_and_what_was_unrelated(online, published):
    files, folder = online[0].files, contents(published)
    assert folder.pop("private.txt") and files == folder | UNRELATED and TEMPLATE in files
    assert (
        b"library_name: mlx" in files["README.md"] and b"KL from the source" in files["README.md"]
    )


def test_an_earlier_output_is_replaced_unasked(online, published, source, tmp_path):
    server, convert, _ = online
    server.repos["us/again"] = server.files | {"LICENSE": b"mine"}
    folder = edited(source(), tmp_path / "in")
    (folder / "LICENSE").write_text("theirs")
    assert "error" not in convert(folder, tmp_path / "out", upload_repo="us/again", rotation="none")
    kept = UNRELATED | {"LICENSE.old": b"mine"}
    assert server.repos["us/again"] == contents(tmp_path / "out") | kept


def test_an_output_whose_card_lists_no_files_is_replaced_without_loss(online, tmp_path):
    server, convert, model = online
    mine = {"chat_template.jinja": b"edited", "tekken.json": b"added"}
    server.repos["me/old"] = contents(Path(__file__).parents[2] / "fixtures/format-3") | mine
    assert "error" not in convert(model, tmp_path / "out", upload_repo="old")
    kept = {f"{name}.old": data for name, data in mine.items()}
    assert server.repos["me/old"].items() >= (contents(tmp_path / "out") | kept).items()
    assert not {"tekken.json", "model.safetensors.old"} & server.repos["me/old"].keys()


@pytest.mark.parametrize("ours", [False, True], ids=["alone", "in an earlier output"])
@pytest.mark.parametrize("name", ["model.safetensors", "README.md", "chat_template.jinja"])
def test_someones_own_file_needs_overwrite(online, published, tmp_path, name, ours):
    server, convert, model = online
    before = dict(server.files) if ours else {}
    before[name] = before.get(name, b"") + b"mine"
    server.repos["me/used"] = dict(before)
    said = convert(model, tmp_path / "out", upload_repo="me/used")
    assert f"holds {name}, which" in said["error"] and "--overwrite" in said["error"]
    assert server.repos["me/used"] == before and not said["worked"]


def test_private_is_private_or_refused(online, tmp_path):
    server, convert, model = online
    server.repos["me/open"] = {}
    said = convert(model, tmp_path / "out", upload_repo="me/open", private=True)
    assert "is public" in said["error"] and not said["worked"]
    assert "is for --upload-repo" in convert(model, tmp_path / "out", private=True)["error"]
    assert "error" not in convert(model, tmp_path / "out", upload_repo="me/closed", private=True)
    assert server.private == {"me/closed"} and "config.json" in server.repos["me/closed"]


def test_a_failed_upload_is_finished_by_the_same_call(online, tmp_path):
    server, convert, model = online
    settings = dict(upload_repo="me/set", bits=[3, 4])
    server.failing.add("me/set-4bit")
    said = convert(model, tmp_path / "m", **settings)["error"]
    assert "The same command" in said and "hf upload" not in said and load(tmp_path / "m-4bit")
    (tmp_path / "m-4bit/private.txt").write_text("stays here")
    server.failing.clear()
    assert "error" not in convert(model, tmp_path / "m", **settings)
    folder = contents(tmp_path / "m-4bit")
    assert folder.pop("private.txt") and server.repos["me/set-4bit"] == folder
    assert not list(tmp_path.glob(".*"))


def test_a_dry_run_reads_the_header_and_not_the_weights(online, published, tmp_path):
    server, convert, model = online
    server.sent.clear()
    plan, whole = convert("them/hosted", tmp_path, dry_run=True), server.hosted["model.safetensors"]
    assert plan["bytes"] == pytest.approx(len(server.files["model.safetensors"]), rel=0.01)
    assert plan["download_bytes"] == len(whole) > 10 * server.sent["model.safetensors"]
    assert not list(model.parent.glob("home/hub/*hosted/snapshots/*/*"))


def test_an_adapter_on_the_hub_gets_the_base_that_it_names(online, source, tmp_path):
    server, convert, _ = online
    layer = "model.layers.0.mlp.up_proj"
    layout = {f"{layer}.lora_A.weight": [1, 8, 128], f"{layer}.lora_B.weight": [2, 192, 8]}
    local = write_adapter(tmp_path / "local", source(), {"lora_alpha": 64}, layout)
    named = write_adapter(tmp_path / "named", "them/base", {"lora_alpha": 64}, layout)
    server.repos["them/base"], server.repos["them/tuned"] = contents(source()), contents(named)
    server.repos["them/both"] = contents(source("qwen2")) | contents(named)
    sizes = [
        len(contents(x)[name]) for x in (source(), named) for name in contents(x) if ".safe" in name
    ]
    server.sent.clear()
    plan = convert("them/tuned", tmp_path / "out", dry_run=True)
    assert plan["download_bytes"] == sum(sizes) > 10 * server.sent["model.safetensors"]
    assert convert(named, tmp_path / "out", dry_run=True)["download_bytes"] == sizes[0]
    wanted = load(local)[0]
    assert mean_kl(wanted, load(source())[0]) > 1e-2
    for name in "tuned", "both":
        assert "error" not in convert(f"them/{name}", tmp_path / name, quantize=False)
        assert mean_kl(wanted, load(tmp_path / name)[0]) < 1e-8
    assert "LoRA, merged into them/base" in (tmp_path / "tuned/README.md").read_text()


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("hf auth login", dict(upload_repo="me/new", token="bad")),
        ("may only read", dict(upload_repo="me/new", token="read")),
        ("may not write in them", dict(upload_repo="them/new")),
        ("may not write in readers", dict(upload_repo="readers/new")),
        ("a token that may write", dict(upload_repo="me/new", token="narrow")),
        ("a token that may write", dict(upload_repo="me/empty", token="narrow")),
        ("holds a PEFT adapter", dict(upload_repo="me/lora", overwrite=True)),
        ("holds a.gguf", dict(upload_repo="me/gguf")),
        ("not a hub name", dict(upload_repo="a b/c/d")),
        ("is gated", dict(model="them/gated")),
        ("is gated", dict(model="them/gated", dry_run=True)),
        ("Check the spelling", dict(model="them/misspelt")),
    ],
)
def test_a_refusal_names_the_cause_and_comes_before_the_work(online, tmp_path, cause, settings):
    server, convert, model = online
    adapter = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"a"}
    server.repos |= {"me/empty": {}, "me/lora": adapter, "me/gguf": {"a.gguf": b"a"}}
    before = json.dumps(server.repos, default=len)
    said = convert(**{"model": model, "output": tmp_path / "out"} | settings)
    assert cause in said["error"] and not said["worked"] and not list(tmp_path.iterdir())
    assert json.dumps(server.repos, default=len) == before


def test_a_download_takes_the_tokenizers_files_and_no_other_subfolder(monkeypatch):
    wanted = ["config.json", "model.safetensors", "tekken.json", "sentencepiece.model", TEMPLATE]
    folders = "onnx", "a", "adapter", "models", f"{TEMPLATE_FOLDER}_old", f"{TEMPLATE_FOLDER}/old"
    others = [f"{folder}/{name}" for folder in folders for name in wanted] + ["pytorch_model.bin"]
    taken = []

    def download(name, revision, **patterns):
        taken.extend(filter_repo_objects(wanted + others, **patterns))
        return name

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    locate("them/model")
    assert taken == wanted


def test_without_a_network_a_cached_model_converts(source, tmp_path):
    cached, commit = tmp_path / "home/hub/models--them--cached", "0" * 40
    shutil.copytree(source(), cached / "snapshots" / commit)
    (cached / "snapshots" / commit / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    with hub.running() as server, hub.client(server, tmp_path, HF_HUB_OFFLINE="1") as convert:
        assert "error" not in convert("them/cached", tmp_path / "cached")
        assert "is not cached" in convert("them/absent", tmp_path / "absent")["error"]
        plan = convert("them/cached", tmp_path / "planned", dry_run=True)
    size = (tmp_path / "cached/model.safetensors").stat().st_size
    assert (plan["bytes"], plan["download_bytes"]) == (pytest.approx(size, rel=0.01), 0)
    card = (tmp_path / "cached/README.md").read_text()
    assert "base_model: them/cached" in card and "license: apache-2.0" in card
