"""Tables, data sets on the hub, and files that are too large to read whole."""

import csv
import gzip
import io
import itertools
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from mlx_hadamard import InputError, convert, perplexity
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.conversion.calibrate import corpus
from mlx_hadamard.text import files
from mlx_hadamard.text.documents import read_dataset, read_documents
from support.models import TEXT

TEXTS = ['The river runs, "quietly".', "", " Köln;\tand\nback \U0001f600\u2028"]
JOINED = "\n\n".join(TEXTS)
TURNS = [{"role": "user", "content": "Add"}, {"role": "assistant", "content": "3"}]


@pytest.fixture(scope="module")
def tokenizer(source):
    return Checkpoint.open(source()).tokenizer()


@pytest.fixture
def read(tokenizer, tmp_path):
    def text_of(name, data):
        data = data.encode() if isinstance(data, str) else data
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return "".join(read_documents(tmp_path / name, tokenizer))

    return text_of


def table(*rows, **dialect):
    csv.writer(written := io.StringIO(), **dialect).writerows(rows)
    return written.getvalue()


def parquet(columns, **settings):
    pyarrow.parquet.write_table(pyarrow.table(columns), written := io.BytesIO(), **settings)
    return written.getvalue()


ROWS = [("id", "text", "url"), *((n, text, "a.test") for n, text in enumerate(TEXTS))]
RECORDS = [{"text": text, "n": -1.5e-9, "seen": False} for text in TEXTS]
SAME = {
    "a.csv": table(*ROWS),
    "a.TSV.gz": table(*ROWS, delimiter="\t"),
    "excel.csv": ("sep=;\r\n" + table(*ROWS, delimiter=";") + ";;\r\n\r\n").encode("utf-16"),
    "titled.csv": table(("Export", "", ""), (), ("ID", " Text ", "URL"), *ROWS[1:]),
    "joined.csv": table(*ROWS[:2], ROWS[0], *ROWS[2:]),
    "spaced.csv": table(*ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "column.csv": table(["text"], *zip(TEXTS, strict=True)),
    "a.jsonl": "\r\n".join(map(json.dumps, RECORDS)),
    "a.json.gz": json.dumps(RECORDS, indent=1, ensure_ascii=False).encode("utf-32"),
    "a.txt": ("\ufeff" + JOINED.replace("\n", "\r\n") + "\x1a"),
    "a.parquet.gz": parquet({"text": TEXTS}, row_group_size=2),
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_the_same_text_wherever_its_chunks_end(read, monkeypatch, name):
    for size in 4, 5, 7, 1000:
        monkeypatch.setattr(files, "_CHUNK_BYTES", size)
        assert read(name, SAME[name]) == JOINED


def test_a_row_may_be_a_conversation(read):
    rows = ("text", "prompt", "completion", "messages"), ("", "Add", 3, ""), ("Hi", "", "", "")
    chat = "<|user|>Add</s><|assistant|>3</s>"
    assert read("a.csv", table(*rows, ("", "", "", json.dumps(TURNS)))) == f"{chat}\n\nHi\n\n{chat}"


FAR = pyarrow.array([17 * 10**17], pyarrow.timestamp("us"))


def test_parquet_columns_that_are_not_used_are_not_read(read):
    assert read("a.parquet", parquet({"seen": FAR, "input": FAR, "text": ["Hi"]})) == "Hi"
    assert "Add" in read("a.parquet", parquet({"seen": FAR, "messages": [TURNS]}))


REFUSED = {
    "unnamed.csv": ("id,kind,body\n1,text,Hi\n2,text,Ho", "needs a header"),
    "wide.csv": ('id,text\n1,"a\nb"\n2,Hi, there', "line 4, has 3 cells"),
    "narrow.csv": ("id,text\n1,Hi\nthere", "line 3, has 1 cells"),
    "quoted.tsv": ('id\ttext\n1\t"Hi," she said', "line 2, has a stray quotation"),
    "open.csv": ('text\n"Hi\nHo', "line 2, has a stray quotation"),
    "twice.csv": ("text,Text\na,b", "several columns"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2, is not valid JSON"),
    "deep.json": ("[" * 5000, "not valid JSON"),
    "late.txt": (b"a\n" * 40_000 + b"\xe9 ", "line 40001"),
    "unnamed.parquet": (parquet({"body": ["a"]}), "needs these columns"),
    "far.parquet": (parquet({"prompt": ["a"], "output": FAR}), 'row 1, has an unreadable "output"'),
    "spoilt.parquet": (b"PAR1" + b"\xff" * 20 + parquet({"text": ["a"]})[24:], "not a Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_could_be_misread_is_refused(read, name):
    with pytest.raises(InputError, match=f"{name}.*{REFUSED[name][1]}"):
        read(name, REFUSED[name][0])


def written(suffix, texts):
    if suffix == "parquet":
        return parquet({"text": texts}, use_dictionary=False, write_batch_size=8)
    records = [{"text": text} for text in texts]
    return {
        "txt": lambda: "\n\n".join(texts),
        "jsonl": lambda: "\n".join(map(json.dumps, records)),
        "json": lambda: json.dumps(records),
        "csv": lambda: table(["text"], *zip(texts, strict=True)),
    }[suffix]().encode()


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "json", "csv", "parquet"])
def test_the_start_of_a_large_file_takes_little_memory(tokenizer, tmp_path, suffix):
    data = written(suffix, [TEXT] * 4000)  # 13 MB of text
    (path := tmp_path / f"a.{suffix}.gz").write_bytes(gzip.compress(data, 1))
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        chunks = read_documents(path, tokenizer)
        assert "".join(itertools.islice(chunks, 3)).startswith(f"{TEXT}\n\n{TEXT}")
        peak = tracemalloc.get_traced_memory()[1] + pyarrow.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("unit", ["ab", "a\n"])
def test_one_record_has_a_limit_and_a_file_has_none(read, monkeypatch, suffix, unit):
    monkeypatch.setattr(files, "MOST_RECORD_CHARACTERS", 1000)
    monkeypatch.setattr(files, "_CHUNK_BYTES", 64)
    assert read(f"a.{suffix}", written(suffix, [unit * 300] * 9)).count("a") == 2700
    for count in 510, 9000:
        with pytest.raises(InputError, match="limit of 1,000 characters"):
            read(f"a.{suffix}", written(suffix, ["a", unit * count]))


def test_a_categorical_column_is_measured_by_the_row(read, monkeypatch):
    monkeypatch.setattr(files, "MOST_RECORD_CHARACTERS", 1000)
    texts = [letter * 600 for letter in "abc"]
    column = pyarrow.array(texts).dictionary_encode()
    assert read("a.parquet", parquet({"text": column}, write_statistics=False)).split() == texts


def test_scoring_and_calibration_stop_before_the_end(source, tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_bytes(written("jsonl", [TEXT] * 100) + b"\nnot JSON")
    settings = dict(context=16, windows=2)
    wanted = perplexity(source(), [TEXT], **settings).perplexity
    assert perplexity(source(), path, **settings).perplexity == wanted
    monkeypatch.setattr(corpus, "_POOL_TOKENS", 4096)
    quick = dict(effort="fast", quantize=False, calibration_tokens=16)
    convert(source(), tmp_path / "out", calibration=path, **quick)


def test_a_dry_run_finds_a_fault_in_the_text(source, tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"body": "b"}')
    with pytest.raises(InputError, match="line 2"):
        convert(source(), tmp_path / "out", calibration=path, dry_run=True)


SHARDS = [f"en/test-0000{n}-of-00002.jsonl" for n in range(2)]


@pytest.mark.parametrize(
    ("listed", "scored", "calibrated"),
    [
        (["latest/train.jsonl", "v1/test.jsonl"], [1], [0]),
        (["contest_train.jsonl", "constraint_test.jsonl"], [1], [0]),
        (["a/Train.jsonl.gz", "a/dev.jsonl", "a/validation1.jsonl"], [2], [0]),
        (["train_test/test.jsonl", "train_test/train.jsonl", "train/a_test.jsonl"], [0], [2]),
        (["test/dataset_info.json", "test/0.jsonl", "train/0.jsonl", "dev/0.jsonl"], [1], [2]),
        ([*SHARDS, "fr/test-00000-of-00002.jsonl"], [0, 1], None),
        (["test/train.jsonl", "train_and_test.jsonl"], None, [0]),
        (["README.md", "data.jsonl"], None, [1]),
        (["README.md"], None, None),
    ],
)
def test_a_split_is_found_by_its_whole_name(
    tokenizer, tmp_path, monkeypatch, listed, scored, calibrated
):
    def download(_, name, **__):
        (path := tmp_path / "a.txt").write_text(name)
        return path

    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: listed)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    for training, wanted in (False, scored), (True, calibrated):
        chunks = read_dataset("me/data", tokenizer, training=training)
        if wanted is None:
            with pytest.raises(InputError, match="me/data has no"):
                next(chunks)
        else:
            assert "".join(chunks).split() == list(np.array(listed)[wanted])
