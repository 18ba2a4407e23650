"""The hub's client reads its settings once, so these run in a process of their own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.utils import filter_repo_objects

import mlx_hadamard
from mlx_hadamard.checkpoint.files import TEMPLATE_FOLDER, locate
from support import hub

TEMPLATE = f"{TEMPLATE_FOLDER}/rag.jinja"
SCRIPT = """
import json, os, sys, mlx_hadamard
for name, (model, settings, token) in json.loads(sys.argv[1]).items():
    os.environ["HF_TOKEN"] = token
    try:
        x = mlx_hadamard.convert(model, f"{sys.argv[2]}/{name}", calibration_tokens=8, **settings)
        print(json.dumps([x.bytes, x.download_bytes] if "dry_run" in settings else "ok"))
    except mlx_hadamard.InputError as error:
        print(json.dumps(str(error)))
"""


def outcomes(scratch, url, cases, **extra):
    clean = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    settings = dict(HF_ENDPOINT=url, HF_HOME=str(scratch / "home"), HF_HUB_DISABLE_XET="1", **extra)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, json.dumps(cases), scratch],
        cwd=Path(mlx_hadamard.__file__).parents[1],
        env=clean | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return dict(zip(cases, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.fixture(scope="module")
def online(source, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("hub")
    model = str(shutil.copytree(source(), scratch / "source"))
    (scratch / "source" / TEMPLATE).parent.mkdir()
    (scratch / "source" / TEMPLATE).write_text("{{ messages[0].content }}")
    shutil.copytree(model, scratch / "published")
    (scratch / "published/private.txt").write_text("stays here")
    with hub.running() as server:
        older = "model-00001-of-00002.safetensors", "tekken.json", f"{TEMPLATE_FOLDER}/a.jinja"
        server.files |= dict.fromkeys(older, b"an older model")
        server.hosted |= {path.name: path.read_bytes() for path in source().iterdir()}
        cases = {
            "planned": ("them/hosted", {"dry_run": True}, "good"),
            "unplanned": ("them/gated", {"dry_run": True}, "good"),
            "published": (model, {"upload_repo": "me/model", "overwrite": True}, "good"),
            "anonymous": (model, {"upload_repo": "me/model"}, "bad"),
            "misnamed": (model, {"upload_repo": "a b/c/d"}, "good"),
            "forbidden": (model, {"upload_repo": "me/forbidden"}, "good"),
            "gated": ("them/gated", {}, "good"),
            "misspelt": ("them/misspelt", {}, "good"),
        }
        return scratch, server, outcomes(scratch, server.url, cases)


def test_an_upload_holds_the_new_model_and_nothing_else(online):
    scratch, server, said = online
    files = server.files
    assert said["published"] == "ok"
    paths = filter(Path.is_file, (scratch / "published").rglob("*"))
    folder = {str(path.relative_to(scratch / "published")): path.read_bytes() for path in paths}
    assert folder.pop("private.txt") and files == folder and TEMPLATE in files
    assert (
        b"library_name: mlx" in files["README.md"] and b"KL from the source" in files["README.md"]
    )


def test_a_dry_run_reads_the_header_and_not_the_weights(online):
    scratch, server, said = online
    (planned, to_download), whole = said["planned"], len(server.hosted["model.safetensors"])
    assert planned == pytest.approx(len(server.files["model.safetensors"]), rel=0.01)
    assert to_download == whole and server.sent["model.safetensors"] < whole / 10
    assert not list(scratch.glob("home/**/snapshots/*/*"))


@pytest.mark.parametrize(
    ("case", "cause", "kept"),
    [
        ("anonymous", "hf auth login", False),
        ("misnamed", "not a hub name", False),
        ("forbidden", "hf upload me/forbidden", True),
        ("gated", "is gated", False),
        ("unplanned", "is gated", False),
        ("misspelt", "Check the spelling", False),
    ],
)
def test_a_refusal_names_the_cause_and_loses_no_work(online, case, cause, kept):
    scratch, _, said = online
    assert cause in said[case] and (scratch / case / "config.json").exists() == kept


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
    cases = {"cached": ("them/cached", {}, ""), "absent": ("them/absent", {}, "")}
    cases["planned"] = "them/cached", {"dry_run": True}, ""
    with hub.running() as server:
        said = outcomes(tmp_path, server.url, cases, HF_HUB_OFFLINE="1")
    assert said["cached"] == "ok" and "is not cached" in said["absent"]
    size = (tmp_path / "cached/model.safetensors").stat().st_size
    assert said["planned"] == [pytest.approx(size, rel=0.01), 0]
    card = (tmp_path / "cached/README.md").read_text()
    assert "base_model: them/cached" in card and "license: apache-2.0" in card
