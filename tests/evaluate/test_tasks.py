"""lm-eval on tasks that the tests write, against plain mlx-lm and NumPy."""

import json
import sys

import mlx.core as mx
import numpy as np
import pytest

from mlx_hadamard import load
from mlx_hadamard.evaluate import scoring
from support.models import OLD_ROPE, TEXT, stock
from support.oracle import log_softmax

CHOICES = [" a", " b", " stone", " river"]
QUESTIONS = [TEXT[at : at + 30].strip() for at in range(0, 240, 30)]


@pytest.fixture
def task(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)

    def write(name, records, **settings):
        (data := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        source = dict(data_files={"test": str(data)}, cache_dir=str(tmp_path / "cache"))
        usual = dict(task=name, dataset_path="json", dataset_kwargs=source, test_split="test")
        fields = dict(doc_to_text="question", doc_to_target="answer", target_delimiter="")
        (tmp_path / f"{name}.yaml").write_text(json.dumps(usual | fields | settings))
        return tmp_path / f"{name}.yaml"

    return write


def log_probability(model, context, answer):
    tokens = np.array([*context, *answer])
    log_p = log_softmax(model(mx.array(tokens[None, :-1])))[0]
    return np.take_along_axis(log_p, tokens[1:, None], -1)[-len(answer) :].sum()


def values(cli, *arguments):
    status, output, errors = cli("evaluate", *arguments, "--json")
    assert status == 0, errors
    return {(row["task"], row["metric"]): row["value"] for row in json.loads(output)}


@pytest.mark.filterwarnings("ignore:.*unpacked")
@pytest.mark.parametrize("settings", [{}, {"rotation": "fused"}, {"mode": "trellis"}])
def test_choices_and_likelihoods_of_each_kind_of_output(
    cli, source, converted, task, monkeypatch, settings
):
    folder = converted(source(), **settings)
    model, encode = stock(folder), load(folder)[1].encode
    table = np.array(
        [[log_probability(model, encode(q), encode(c)) for c in CHOICES] for q in QUESTIONS]
    )
    answers = [int(x) for x in (*table.argmax(1)[:5], *table.argmin(1)[5:])]
    records = [dict(question=q, answer=a) for q, a in zip(QUESTIONS, answers, strict=True)]
    choosing = task("choosing", records, output_type="multiple_choice", doc_to_choice=CHOICES)
    records = [dict(question=q, answer=CHOICES[2]) for q in QUESTIONS]
    ending = task(
        "ending", records, output_type="loglikelihood", metric_list=[dict(metric="perplexity")]
    )
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", 32 * 260)  # an answer spans several slices
    monkeypatch.setattr("lm_eval.api.metrics.bootstrap_stderr", lambda *_, **__: 0.0)
    found = values(cli, folder, "--tasks", choosing, ending)
    assert found["choosing", "acc"] == 5 / 8
    assert np.log(found["ending", "perplexity"]) == pytest.approx(-table[:, 2].mean(), rel=2e-3)


def test_a_long_text_is_scored_in_windows_and_a_chat_is_answered(cli, source, task):
    folder = source(**OLD_ROPE)
    model, tokenizer = stock(folder), load(folder)[1]
    text, tokens = TEXT[:300], tokenizer.encode(TEXT[:300])
    nats = log_probability(model, [0], tokens[:256])
    nats += log_probability(model, tokens[-257:256], tokens[256:])
    rolling = task("rolling", [dict(question="", answer=text)], output_type="loglikelihood_rolling")
    found = values(cli, folder, "--tasks", rolling)
    assert found["rolling", "bits_per_byte"] == pytest.approx(
        -nats / np.log(2) / len(tokens), rel=1e-4
    )

    def greedy(question):
        written = tokenizer.apply_chat_template(
            [dict(role="user", content=question)], add_generation_prompt=True
        )
        for _ in range(4):
            written.append(int(model(mx.array([written]))[0, -1].argmax()))
        return tokenizer.decode(written[-4:])

    texts = list(map(greedy, QUESTIONS))
    stop = next(letter for text in texts for letter in text[1:] if letter.isascii())
    answers = [text.partition(stop)[0] for text in texts[:-1]] + ["wrong"]
    records = [dict(question=q, answer=a) for q, a in zip(QUESTIONS, answers, strict=True)]
    limits = dict(until=[stop], max_gen_toks=4)
    writing = task("writing", records, output_type="generate_until", generation_kwargs=limits)
    found = values(cli, folder, "--tasks", writing, "--apply-chat-template")
    assert found["writing", "exact_match"] == 7 / 8


def test_a_task_that_cannot_run_gets_one_line(cli, source, task):
    records = [dict(question="a", answer="b")]
    beams = dict(output_type="generate_until", generation_kwargs=dict(num_beams=4, max_gen_toks=2))
    for path, said in (
        (task("beams", records, **beams), "num_beams"),
        (task("code", records, unsafe_code=True), "would run code"),
        (task("broken", records, test_split="absent"), "Cannot load"),
    ):
        status, output, errors = cli("evaluate", source(), "--tasks", path)
        assert (status, output) == (1, "") and said in errors.splitlines()[-1]


def test_without_lm_eval_the_error_names_the_extra(cli, source, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    status, _, errors = cli("evaluate", source(), "--tasks", "arc_easy")
    assert status == 1 and '".[tasks]"' in errors
