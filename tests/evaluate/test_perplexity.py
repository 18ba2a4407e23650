import codecs
import json
import math

import mlx.core as mx
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from mlx_hadamard import InputError, compare, perplexity
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.evaluate import scoring
from support import oracle
from support.models import TEXT, edited


def by_hand(folder, windows):
    logits = Checkpoint.open(folder).plain_model()(mx.array(windows[:, :-1]))
    return logits, -np.take_along_axis(oracle.log_softmax(logits), windows[:, 1:, None], -1)


def tokens_of(folder):
    return np.array(Checkpoint.open(folder).tokenizer().encode(TEXT, add_special_tokens=False))


@pytest.mark.parametrize("piece", [2048, 16])
def test_every_figure_matches_a_computation_by_hand(source, converted, text, monkeypatch, piece):
    monkeypatch.setattr(scoring, "_PIECE", piece)
    windows = tokens_of(source())[:150].reshape(3, 50)
    (logits, losses), (original, before) = (
        by_hand(f, windows) for f in (converted(source()), source())
    )
    score = perplexity(converted(source()), text, context=50, windows=3, reference=source())
    assert (score.tokens, score.context) == (147, 50)
    assert score.perplexity == pytest.approx(math.exp(losses.mean()), rel=1e-4)
    assert score.stderr == pytest.approx(score.perplexity * losses.std(ddof=1) / 147**0.5, rel=1e-3)
    assert score.reference_perplexity == pytest.approx(math.exp(before.mean()), rel=1e-4)
    assert score.kl == pytest.approx(oracle.kl(original, logits).mean(), rel=1e-3)
    assert score.top1_agreement == pytest.approx(
        (logits.argmax(-1) == original.argmax(-1)).mean().item()
    )


def test_a_model_against_itself(source, text):
    score = perplexity(source(), text, reference=source())
    assert (score.kl, score.top1_agreement, score.context) == (0, 1, 256)
    assert score.tokens == len(tokens_of(source())) // 256 * 255


def test_each_window_starts_with_bos_if_the_tokenizer_adds_it(source, text, tmp_path):
    folder = edited(source(), tmp_path / "bos")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    start, body = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    )
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [start, body],
        "pair": [start, body, body],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    windows = np.pad(tokens_of(folder)[:38].reshape(2, 19), ((0, 0), (1, 0)))
    found = perplexity(folder, text, context=20, windows=2).perplexity
    assert found == pytest.approx(math.exp(by_hand(folder, windows)[1].mean()), rel=1e-4)
    plain = perplexity(source(), text, context=20, windows=2).perplexity
    assert perplexity(folder, text, context=20, windows=2, bos=False).perplexity == plain


def score_of(source, path, data):
    path.write_bytes(data)
    score = perplexity(source(), path, context=200)
    return score.perplexity, score.tokens


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
    ],
    ids=["crlf", "cr", "bom", "utf-16", "utf-16-be", "utf-32"],
)
def test_the_same_text_saved_another_way(source, tmp_path, data):
    path = tmp_path / "text.txt"
    assert score_of(source, path, data) == score_of(source, path, TEXT.encode())


def test_records_are_documents_joined_by_two_newlines(source, tmp_path, monkeypatch):
    rows = [{"text": "first é\n"}, {"text": ""}, {"text": "second\u2028line"}]
    wanted = score_of(source, tmp_path / "a.txt", "first é\n\n\n\n\nsecond\u2028line".encode())
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert score_of(source, tmp_path / "a.jsonl", lines.encode("utf-8-sig")) == wanted
    assert (
        score_of(source, tmp_path / "a.JSON", json.dumps(rows, indent=2).encode("utf-16")) == wanted
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), table := tmp_path / "a.parquet")
    assert score_of(source, table, table.read_bytes()) == wanted

    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *a, **_: asked.append(a) or table)
    assert perplexity(source(), dataset="wikitext2").perplexity == wanted[0]
    assert asked == [("Salesforce/wikitext", "wikitext-2-raw-v1/test-00000-of-00001.parquet")]


def test_messages_go_through_the_chat_template(source, tmp_path):
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    found = score_of(source, tmp_path / "a.jsonl", json.dumps({"messages": turns}).encode())
    assert found == score_of(source, tmp_path / "a.txt", b"<|user|>hi</s><|assistant|>hello</s>")
    assert found[1] == 10  # a short text is one short window


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("a.txt", b"", "holds no text"),
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"a", "too short"),
        ("a.txt", TEXT.encode("cp1252"), "Windows-1252"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', 'line 2, needs a "text"'),
        ("a.jsonl", b'{"messages": ["hi"]}', '"role"'),
        ("a.jsonl", b'{"text": "a\\ud800"}', "surrogate"),
        ("a.parquet", b"not a table", "not a Parquet file"),
    ],
)
def test_unreadable_text_is_refused_with_the_cause(source, tmp_path, name, data, said):
    with pytest.raises(InputError, match=said):
        score_of(source, tmp_path / name, data)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"context": 257}, "limit of 256"),
        ({"context": 1}, "at least 2"),
        ({"windows": 0}, "at least 1"),
        ({"dataset": "wikitext2"}, "not both"),
    ],
)
def test_bad_settings(source, text, settings, said):
    with pytest.raises(InputError, match=said):
        perplexity(source(), text, **settings)


ODD = {
    "text": [5, b"a.txt", {"text": "a"}, ["a", None], ["\ud800"], "a\0", "a" * 9000, "~no one/a"],
    "dataset": ["", 5, ["wikitext2"]],
    "context": ["16", 16.5, True, np.array([8, 16])],
    "windows": ["1", 1.5, float("nan")],
    "bos": ["no", np.ones(2)],
    "trust_remote_code": ["false"],
    "reference": [5, "", "a\0", [None, None]],
    "progress": [True],
}


@pytest.mark.parametrize(
    ("function", "own"),
    [
        (perplexity, {"kv_bits": [np.array([2, 4])], "gelu": [["mlx"]], "group": [2]}),
        (compare, {"stock": ["no"], "output": [5, "~no one/a.html", "a" * 9000 + ".html"]}),
    ],
)
def test_an_odd_argument_is_refused(source, text, function, own):
    for name, values in (ODD | own).items():
        usual = {"reference": source()} | ({} if name == "dataset" else {"text": text})
        for value in values:
            with pytest.raises(InputError, match=f"(?i){name}|no file|folder|page|document"):
                function(source(), **usual | {name: value})
    for model in None, 5, b"model", [None], [[source()]]:
        with pytest.raises(InputError, match="folder"):
            function(model, text, reference=source())


def test_numpys_numbers_are_numbers(source, text):
    score = perplexity(source(), text, context=np.uint8(200), windows=np.uint8(2), bos=np.True_)
    assert json.dumps([score.tokens, score.context]) == "[398, 200]"


def test_a_reference_with_another_vocabulary(source, text, tmp_path):
    other = edited(source(), tmp_path / "other")
    path = other / "tokenizer.json"
    path.write_text(path.read_text().replace("<|user|>", "<|human|>"))
    for reference in other, source(vocab_size=300):
        with pytest.raises(InputError, match="vocabulary"):
            perplexity(source(), text, reference=reference)
