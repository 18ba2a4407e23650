import base64
import json
import shutil

import mlx_lm.models.llama
import pytest

from mlx_hadamard import InputError, convert, load
from mlx_hadamard.checkpoint.files import TEMPLATE_FOLDER
from mlx_hadamard.conversion import pipeline
from support.models import edited

QUICK = dict(effort="fast", calibration_tokens=32)
QUESTION = [{"role": "user", "content": "hi"}]


def with_tekken_alone(source, folder):
    edited(source, folder)
    pieces = [bytes([byte]) for byte in range(250)] + [b"hi", b"th"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    specials = [
        {"rank": rank, "token_str": token, "is_control": True}
        for rank, token in enumerate(["<s>", "</s>", "<unk>"])
    ]
    sizes = {"default_vocab_size": 255, "default_num_special_tokens": 3, "num_vocab_tokens": 252}
    config = {"pattern": r"\s+|\S+", "version": "v7"} | sizes
    (folder / "tokenizer.json").unlink()
    (folder / "tekken.json").write_text(
        json.dumps({"config": config, "vocab": vocabulary, "special_tokens": specials})
    )
    return folder


def with_templates(folder, encoding="utf-8", **templates):
    (folder / TEMPLATE_FOLDER).mkdir(exist_ok=True)
    for name, text in templates.items():
        (folder / TEMPLATE_FOLDER / f"{name}.jinja").write_text(text, encoding=encoding)
    return folder


def test_tekken_alone_replaces_an_older_models_tokenizer(source, converted, tmp_path):
    output = shutil.copytree(converted(source()), tmp_path / "out")
    convert(with_tekken_alone(source(), tmp_path / "in"), output, overwrite=True, **QUICK)
    assert load(output)[1].encode("hi the") == [253, 3 + ord(" "), 254, 3 + ord("e")]


def test_named_templates_travel_and_replace_those_of_an_older_model(source, converted, tmp_path):
    output = with_templates(
        shutil.copytree(converted(source()), tmp_path / "out"), older="a", rag="b"
    )
    (output / TEMPLATE_FOLDER / "notes.txt").write_text("mine")
    folder = edited(source(), tmp_path / "in")
    with_templates(folder, "utf-16", rag="é {{ messages[0].content }}", tool_use="c")
    convert(folder, output, overwrite=True, **QUICK)
    tokenizer = load(output)[1]
    assert tokenizer.chat_template.keys() == {"default", "rag", "tool_use"}
    assert tokenizer.apply_chat_template(QUESTION, chat_template="rag", tokenize=False) == "é hi"
    assert (output / TEMPLATE_FOLDER / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", TEMPLATE_FOLDER + "/a.jinja", "config.json"]
)
def test_a_file_that_is_not_unicode_is_refused_by_name(source, tmp_path, name):
    folder = with_templates(edited(source(), tmp_path / "in"), a="a")
    (folder / name).write_bytes('{"model_type": "Réponds"}'.encode("cp1252"))
    for call in load, lambda folder: convert(folder, tmp_path / "out", progress=pytest.fail):
        with pytest.raises(InputError, match=f"{name} is not Unicode text"):
            call(folder)


def test_a_processors_config_is_read_before_the_work(wrapper, tmp_path):
    folder = edited(wrapper("idefics3"), tmp_path / "in")
    (folder / "processor_config.json").write_bytes('{"a": "é"}'.encode("cp1252"))
    with pytest.raises(InputError, match="processor_config.json is not Unicode text"):
        convert(folder, tmp_path / "out", progress=pytest.fail)


def test_what_mlx_lm_picks_by_the_models_type_is_kept(source, tmp_path, monkeypatch):
    defaults = {"tool_parser_type": "json_tools", "eos_token_ids": [7]}
    monkeypatch.setattr(mlx_lm.models.llama, "TOKENIZER_DEFAULTS", defaults, raising=False)
    folder = edited(source(), tmp_path / "in", config=lambda config: config.pop("eos_token_id"))
    convert(folder, tmp_path / "out", **QUICK)
    assert load(tmp_path / "out")[1].eos_token_ids == {1, 7}
    assert mlx_lm.load(tmp_path / "out", trust_remote_code=True)[1].eos_token_ids == {1, 7}
    assert load(tmp_path / "out")[1].tool_call_start == "<tool_call>"


def replacing(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


LOSSES = {
    "is broken": lambda folder: (folder / "tokenizer.json").unlink(),
    "in: chat templates\\.": lambda folder: shutil.rmtree(folder / TEMPLATE_FOLDER),
    "tokens for a conversation": replacing("chat_template.jinja", "</s>", ""),
    "special tokens": replacing("tokenizer_config.json", "</s>", "<s>"),
    "tokens for a text": replacing("tokenizer.json", 'prefix_space": false', 'prefix_space": true'),
}


@pytest.mark.parametrize("said", LOSSES)
def test_a_tokenizer_that_came_out_different_is_not_published(source, tmp_path, monkeypatch, said):
    folder, copy = (
        with_templates(edited(source(), tmp_path / "in"), rag="a"),
        pipeline.copy_side_files,
    )
    monkeypatch.setattr(pipeline, "copy_side_files", lambda *a: (copy(*a), LOSSES[said](a[0])))
    with pytest.raises(InputError, match=said):
        convert(folder, tmp_path / "out", quantize=False, **QUICK)
    assert not (tmp_path / "out").exists()


NEEDS_SYSTEM = "{{ raise_exception('Refused.') if messages[0].role != 'system' }}"


@pytest.mark.parametrize(
    "template",
    [NEEDS_SYSTEM + "{{ messages[-1].content }}", "{{ messages[0].content.a.b }}", "{% if %}"],
    ids=["needs a system message", "needs fields", "does not parse"],
)
def test_a_template_that_raises_is_left_out_of_sampling(cli, source, text, tmp_path, template):
    folder, output = edited(source(), tmp_path / "in"), tmp_path / "out"
    (folder / "chat_template.jinja").write_text(template)
    with pytest.warns(UserWarning, match="sampled without it"):
        result = convert(folder, output, **QUICK)
    assert "sampled without it" in result.notes[0]
    assert (output / "chat_template.jinja").read_text() == template
    status, _, errors = cli("generate", output, "-p", "a")
    assert status == 1 and "--system-prompt" in errors and "--ignore-chat-template" in errors
    if template.startswith(NEEDS_SYSTEM):
        assert cli("generate", output, "-p", "a", "--system-prompt", "b", "-m", 1)[0] == 0
        flags = "--reference", folder, "--text", text, "--windows", 1, "--prompt", "a"
        status, _, errors = cli("report", output, *flags, "-o", tmp_path / "a.html")
        assert status == 0 and "without the chat template" in errors
