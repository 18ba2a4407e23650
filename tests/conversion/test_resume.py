import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_hadamard
from mlx_hadamard import InputError, convert, load
from mlx_hadamard.conversion import journal
from mlx_hadamard.conversion.calibrate import corpus, layerwise
from mlx_hadamard.conversion.calibrate.slices import Slicer
from mlx_hadamard.conversion.solve import stages
from mlx_hadamard.conversion.write import shards
from support.models import edited

QUICK = dict(effort="fast", calibration_tokens=64)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stop_at(stage, steps):
    def progress(name, done, total):
        if (name, done) == (stage, steps):
            raise KeyboardInterrupt

    return progress


def interrupted(folder, target, steps=2, **settings):
    with pytest.raises(KeyboardInterrupt):
        convert(folder, target, progress=stop_at("Solving blocks", steps), **QUICK | settings)


@pytest.fixture
def work_done(monkeypatch):
    """The stages that were solved, and the number of blocks that were run."""
    solved, run = [], []
    rotate, in_slices = stages.rotate_stage, Slicer.run
    monkeypatch.setattr(
        stages, "rotate_stage", lambda s, *a: solved.append(s.path) or rotate(s, *a)
    )
    monkeypatch.setattr(Slicer, "run", lambda *a: run.append(1) or in_slices(*a))
    monkeypatch.setattr(layerwise, "_BOOKMARK_EVERY_SECONDS", 0)
    return solved, run


@pytest.mark.parametrize(
    ("kind", "settings", "blocks_run"),
    [
        ("llama", {}, 3),
        ("llama", {"mode": "trellis", "bpw": 3}, 3),
        ("qwen2", {"rotation": "fused", "bpw": 6}, 3),
        ("gemma4_text", {}, 4),
    ],
)
def test_the_same_call_goes_on_and_writes_the_same_bytes(
    source, tmp_path, monkeypatch, work_done, kind, settings, blocks_run
):
    folder, (solved, run) = source(kind, num_hidden_layers=4), work_done
    convert(folder, tmp_path / "unbroken", **QUICK | settings)
    interrupted(folder, tmp_path / "out", **settings)
    for partial in tmp_path / "out", *tmp_path.glob(".out*/**/"):
        with pytest.raises(InputError):
            load(partial)
    solved.clear(), run.clear()
    monkeypatch.setattr(corpus, "sample", None)
    convert(folder, tmp_path / "out", **QUICK | settings)
    assert solved == ["model.layers.2", "model.layers.3", ""] and len(run) == blocks_run
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "unbroken"]


@pytest.mark.parametrize("change", ["settings", "source", "text"])
def test_a_change_starts_afresh(source, text, tmp_path, work_done, change):
    folder, own_text = edited(source(), tmp_path / "in"), tmp_path / "text.txt"
    own_text.write_bytes(text.read_bytes())
    interrupted(folder, tmp_path / "out", calibration=own_text)
    if change != "settings":
        os.utime(folder / "model.safetensors" if change == "source" else own_text, (1, 1))
    work_done[0].clear()
    convert(
        folder,
        tmp_path / "out",
        calibration=own_text,
        bits=3 if change == "settings" else 4,
        **QUICK,
    )
    assert len(work_done[0]) == 3


def test_files_that_are_no_input_come_and_go(source, text, tmp_path, work_done):
    folder, texts = edited(source(), tmp_path / "in"), tmp_path / "texts"
    texts.mkdir()
    shutil.copy(text, texts)
    interrupted(folder, tmp_path / "out", calibration=texts)
    for path in texts / ".DS_Store", *map(folder.joinpath, (".DS_Store", "._a.model", "notes.txt")):
        path.write_bytes(b"\0")
    work_done[0].clear()
    with pytest.raises(KeyboardInterrupt):
        convert(
            folder, tmp_path / "out", calibration=texts, progress=stop_at("Scoring", 0), **QUICK
        )
    assert work_done[0] == [""]
    (texts / "more.txt").write_text("This one is an input.")
    convert(folder, tmp_path / "out", calibration=texts, **QUICK)
    assert len(work_done[0]) == 1 + 3


def test_a_step_whose_file_is_cut_off_is_done_again(source, tmp_path, work_done):
    settings, solved = QUICK | {"effort": "best", "calibration_tokens": 16}, work_done[0]
    convert(source(), tmp_path / "unbroken", **settings)
    with pytest.raises(KeyboardInterrupt):
        convert(source(), tmp_path / "stopped", progress=stop_at("Scoring", 0), **settings)
    cases = {
        "stage-0": (-9, ["model.layers.0"]),  # saved activations lie beyond it
        "unrounded-model.layers.1.mlp.down_proj": (20, ["model.layers.1"]),
        "text": (0, []),
    }
    for name, (end, again) in cases.items():
        work = shutil.copytree(tmp_path / ".stopped.partial", tmp_path / f".{name}.partial")
        path = work / f"journal/{name}.safetensors"
        path.write_bytes(path.read_bytes()[:end])
        solved.clear()
        convert(source(), tmp_path / name, **settings)
        assert solved == again and contents(tmp_path / name) == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("where", ["journal", "shard"])
def test_a_full_disk_is_an_error_that_resumes(cli, source, tmp_path, monkeypatch, work_done, where):
    def full(*_):
        if len(work_done[0]) >= 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = "convert", source(), "-o", tmp_path / "out", "--calibration-tokens", 64
    with monkeypatch.context() as patch:
        patch.setattr(*((journal.os, "fsync") if where == "journal" else (shards, "_copy")), full)
        status, _, errors = cli(*command)
    assert status == 1 and "No space left" in errors and not (tmp_path / "out").exists()
    work_done[0].clear()
    assert cli(*command)[0] == 0 and len(work_done[0]) == {"journal": 2, "shard": 0}[where]
    convert(source(), tmp_path / "unbroken", calibration_tokens=64)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_a_second_run_is_refused_until_the_first_is_killed(source, tmp_path):
    script = f"""
import sys, mlx_hadamard
def progress(stage, done, total):
    if (stage, done) == ("Solving blocks", 1):
        print(flush=True), input()
mlx_hadamard.convert(*sys.argv[1:], progress=progress, **{QUICK})
"""
    command, root = (
        [sys.executable, "-c", script, source(), tmp_path / "out"],
        Path(mlx_hadamard.__file__).parents[1],
    )
    with subprocess.Popen(
        command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as first:
        assert first.stdout.readline()
        with pytest.raises(InputError, match="Another conversion"):
            convert(source(), tmp_path / "out", **QUICK)
        first.send_signal(signal.SIGKILL)
    steps = []
    convert(source(), tmp_path / "out", progress=lambda *at: steps.append(at), **QUICK)
    convert(source(), tmp_path / "unbroken", **QUICK)
    assert steps[0] == ("Solving blocks", 0, 2)
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_the_shards_keep_every_tensor_aligned(tmp_path):
    tensors = {
        "a": mx.ones(3, mx.uint8),
        "b": mx.arange(3.0),
        "c": mx.ones(1, mx.float16),
        "d": mx.array(7),
    }
    mx.save_safetensors(str(tmp_path / "part"), tensors, {"metadata": ""})
    shards.write_shards(tmp_path, shards.Contents(stages=[tmp_path / "part.safetensors"]), 8)
    header, start = shards.read_header(tmp_path / "model.safetensors")
    for name, x in mx.load(str(tmp_path / "model.safetensors")).items():
        assert (
            mx.array_equal(x, tensors.pop(name))
            and (start + header[name]["data_offsets"][0]) % x.itemsize == 0
        )
    assert not tensors


@pytest.mark.parametrize("name", ["api.py", "linear.c", "prepare.h", "matvec.cu", "dialect.metal"])
def test_the_fingerprint_follows_the_code_and_the_kernels(tmp_path, monkeypatch, name):
    skipped = shutil.ignore_patterns("*.so", "__pycache__")
    package = shutil.copytree(journal._PACKAGE, tmp_path / "package", ignore=skipped)
    before = journal.fingerprint((), [])
    monkeypatch.setattr(journal, "_PACKAGE", package)
    assert journal.fingerprint((), []) == before
    next(package.rglob(name)).write_text("changed")
    assert journal.fingerprint((), []) != before
