import os
import shutil
from pathlib import Path

import pytest

from mlx_hadamard import InputError, convert, load
from mlx_hadamard.conversion.write import model
from support.models import config_of, edited, mean_kl

QUICK = dict(effort="fast", calibration_tokens=32)
OWN = {"notes.txt": b"a", ".git/HEAD": b"b", "adapters/adapters.safetensors": b"c"}


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def used(source, converted, tmp_path):
    """An earlier output, in which its owner has gone on working."""
    output = Path(shutil.copytree(converted(source()), tmp_path / "out"))
    for name, data in OWN.items():
        (output / name).parent.mkdir(exist_ok=True)
        (output / name).write_bytes(data)
    return output


def test_an_output_that_would_destroy_something_is_refused(source, tmp_path):
    folder, notes = edited(source(), tmp_path / "in"), tmp_path / "notes"
    notes.mkdir()
    (notes / "mine.txt").write_text("keep")
    before = contents(folder)
    for output, overwrite, said in [
        (notes, False, "exists already"),
        (notes, True, "not a model's folder"),
        (folder, True, "is or holds"),
        (tmp_path, True, "is or holds"),
    ]:
        with pytest.raises(InputError, match=said):
            convert(folder, output, overwrite=overwrite, **QUICK)
    assert contents(folder) == before and contents(notes) == {"mine.txt": b"keep"}


def test_overwrite_keeps_the_old_model_until_the_new_one_is_whole(
    source, converted, tmp_path, monkeypatch
):
    output = Path(shutil.copytree(converted(source()), tmp_path / "out"))
    before = contents(output)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model, "write_config", lambda *_, **__: 1 / 0)
        convert(source(), output, bits=8, overwrite=True, **QUICK)
    assert contents(output) == before
    convert(source(), output, bits=8, overwrite=True, **QUICK)
    assert config_of(output)["quantization"]["bits"] == 8 and list(tmp_path.iterdir()) == [output]
    assert mean_kl(load(source())[0], load(output)[0]) < 1e-3


def test_the_source_under_another_spelling_is_refused(source, tmp_path, monkeypatch):
    # On a Mac, `resolve` leaves "Model" and "model" apart, although they are one folder.
    folder = edited(source(), tmp_path / "model")
    if not (tmp_path / "Model").exists():
        (tmp_path / "Model").symlink_to(folder)
    monkeypatch.setattr(Path, "resolve", Path.absolute)
    with pytest.raises(InputError, match="is or holds"):
        convert(folder, tmp_path / "Model", overwrite=True, **QUICK)


def test_overwrite_replaces_the_model_and_nothing_else(source, used, tmp_path):
    convert(source(), used, rotation="none", overwrite=True, **QUICK)
    convert(source(), tmp_path / "fresh", rotation="none", **QUICK)
    assert contents(used) == contents(tmp_path / "fresh") | OWN


def test_files_that_are_in_the_way_are_renamed(source, used):
    card = (used / "README.md").read_bytes().replace(b"Run it", b"My own words")
    for name, data in ("README.md", card), ("README.md.old", b"d"), ("model-a.safetensors", b"e"):
        (used / name).write_bytes(data)
    with pytest.warns(UserWarning, match="kept as README.md.old"):
        convert(source(), used, overwrite=True, **QUICK)
    kept = contents(used)
    assert {kept["README.md.old"], kept["README.md.old.old"]} == {card, b"d"}
    assert kept["model-a.safetensors.old"] == b"e" and "model-a.safetensors" not in kept


@pytest.mark.parametrize("older", [False, True], ids=["this release's", "the first release's"])
def test_files_that_were_edited_or_added_are_kept(source, used, tmp_path, older):
    if older:
        shutil.copytree(Path(__file__).parents[2] / "fixtures/format-3", used, dirs_exist_ok=True)
    names = "chat_template.jinja", "config.json", "generation_config.json", "hadamard_model.py"
    mine = {name: f"my {name}".encode() for name in (*names, "vocab.json")}
    mine["adapter_config.json"] = b'{"peft_type": "LORA"}'
    for name, data in mine.items():
        (used / name).write_bytes(data)
    with pytest.warns(UserWarning, match="chat_template.jinja.old"):
        convert(source(), used, rotation="none", overwrite=True, **QUICK)
    convert(source(), tmp_path / "fresh", rotation="none", **QUICK)
    wanted = contents(tmp_path / "fresh") | OWN | {f"{k}.old": x for k, x in mine.items()}
    assert contents(used).items() >= wanted.items() and (older or contents(used) == wanted)
    assert not mine.keys() & contents(used).keys() - contents(tmp_path / "fresh").keys()


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_a_death_while_publishing_loses_nothing(source, used, monkeypatch, renames):
    rename, done = os.rename, []

    def dying(*paths):  # a dead process does not tidy up, so every later rename fails too
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(rename(*paths))

    before = contents(used)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "rename", dying)
        convert(source(), used, bits=8, overwrite=True, **QUICK)
    assert not OWN.items() <= contents(used).items()
    with pytest.raises(InputError, match="exists already"):
        convert(source(), used, **QUICK)
    assert OWN.items() <= contents(used).items()
    if renames == 1:
        assert contents(used) == before
    else:
        assert mean_kl(load(source())[0], load(used)[0]) < 1e-3
