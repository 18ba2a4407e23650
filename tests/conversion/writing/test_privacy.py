import json

import pytest

from mlx_hadamard import convert
from mlx_hadamard.conversion import pipeline
from mlx_hadamard.conversion.publish.privacy import without_local_paths
from support.models import edited

PRIVATE_FILES = [
    *("tokenizer_corpus.txt", "tokenizer.json.bak", "vocab.notes.md", "my_vocab.txt", "vocab.txt"),
    *("churn.model", "chat_template.txt", "LICENSE_KEYS.txt", "NOTICE_to_staff.md", "a.tiktoken"),
]
PATHS = [
    *("/home/SECRET/run", "/SECRET", "~/SECRET", "./SECRET", "../SECRET/a", r"C:\Users\SECRET"),
    *(r"\\SECRET\share", "file:///SECRET/a", "s3://SECRET/a", "train --data=/mnt/SECRET/a.jsonl"),
]


@pytest.mark.parametrize("path", PATHS)
def test_a_path_is_dropped_at_any_depth(path):
    found = without_local_paths({"a": path, "b": {"c": [{"d": path, "e": 1}, path, "f"], path: 2}})
    assert found == {"b": {"c": [{"e": 1}, "f"]}}


def test_what_only_looks_like_a_path_stays():
    settings = {
        "eos_token": "/stop",
        "additional_special_tokens": ["/no_think", "./"],
        "added_tokens_decoder": {"7": {"content": "/a/b"}},
        "chat_template": [{"name": "default", "template": "/system Work in /mnt/data/."}],
        "vision_tower": "openai/clip-vit",
        "license_link": "https://example.com/a/LICENSE",
        "prompt": "Say yes/no/maybe, or /think. </a/b>",
        "model_file": "hadamard_model.py",
        "modules": [{"path": "model.layers.0"}],
    }
    assert without_local_paths(settings) == settings


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_nothing_private_reaches_the_output(wrapper, tmp_path, monkeypatch):
    (tmp_path / "a SECRET place").mkdir()
    folder = edited(wrapper("idefics3"), tmp_path / "a SECRET place/in")
    for name in PRIVATE_FILES:
        (folder / name).write_bytes("SECRET données".encode("cp1252"))
    (folder / "LICENSE-MODEL.md").write_text("terms")
    (folder / "README.md").write_text("---\nlicense: mit\nlicense_link: /home/SECRET/terms\n---\n")
    (folder / "generation_config.json").write_text("{}")
    private = {"_name_or_path": "SECRET", "run": {"output_dir": "runs/SECRET", "data": PATHS}}
    private["token"] = "hf_" + 6 * "SECRET"
    for path in folder.glob("*config.json"):
        settings = json.loads(path.read_text()) | private
        for key in {"text_config", "vision_config"} & settings.keys():
            settings[key] |= private
        path.write_text(json.dumps(settings))
    note = f"{folder}/a.json and /mnt/SECRET/b.txt are odd."
    monkeypatch.setattr(pipeline, "check_reading", lambda job: job.notes.add(note))
    convert(folder, tmp_path / "out", effort="fast", calibration_tokens=16, quantize=False)
    written = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert not [name for name, data in written.items() if b"SECRET" in data]
    assert written["LICENSE-MODEL.md"] == b"terms" and "preprocessor_config.json" in written
    assert b"a.json and b.txt are odd" in written["README.md"] and b": mit" in written["README.md"]
