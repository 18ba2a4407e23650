import json
import re

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest

from mlx_hadamard import InputError, compare, load, perplexity
from mlx_hadamard.evaluate import reference, scoring
from mlx_hadamard.evaluate.plot import linear_axis, log_axis
from support.models import OLD_ROPE, TEXT, edited, stock
from support.oracle import kl, log_softmax
from support.pages import Page

SHORT = dict(context=100, windows=3)


def figures(result):
    return {key: x for key, x in vars(result).items() if key not in ("model", "tokens_per_second")}


def windows_of(folder):
    return np.array(load(folder)[1].encode(TEXT)[:300]).reshape(3, 100)


@pytest.mark.parametrize(
    ("kind", "head_apart"), [("llama", True), ("gemma2", True), ("llama", False)]
)
def test_each_figure_is_what_plain_mlx_lm_and_numpy_give(
    source, converted, text, monkeypatch, kind, head_apart
):
    folder, windows = source(kind, **OLD_ROPE), windows_of(source())
    models, passes = [converted(folder), folder], []
    monkeypatch.setattr(scoring, "_LOGITS_AT_ONCE", 40 * 260)
    monkeypatch.setattr(
        reference, "logits_of", lambda *a: passes.append(1) or scoring.logits_of(*a)
    )
    if not head_apart:
        monkeypatch.setattr(reference, "large_head", lambda *_: None)
    rounded, same = compare(models, text, reference=folder, **SHORT)
    assert len(passes) == 3 * head_apart and same.kl < 1e-8 and same.top1_agreement == 1

    ours, theirs = (stock(each)(mx.array(windows[:, :-1])) for each in models)
    by_token, losses = (
        kl(theirs, ours),
        np.take_along_axis(log_softmax(ours), windows[:, 1:, None], -1),
    )
    size = (models[0] / "model.safetensors").stat().st_size
    parameters = sum(x.size for x in mx.load(str(folder / "model.safetensors")).values())
    assert rounded.model == str(models[0])
    assert figures(rounded) == pytest.approx(
        {
            "bytes": size,
            "bits_per_weight": 8 * size / parameters,
            "perplexity": np.exp(-losses.mean()),
            "kl": by_token.mean(),
            "kl_p99": np.percentile(by_token, 99),
            "top1_agreement": float((ours.argmax(-1) == theirs.argmax(-1)).mean()),
            "reference_perplexity": same.perplexity,
            "tokens": 297,
            "context": 100,
        },
        rel=5e-3,
    )


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {"torch_dtype": "float16"}), ("qwen3_moe", {})]
)
def test_the_stock_row_is_that_of_a_folder_from_mlx_lm(source, text, tmp_path, kind, changes):
    folder = source(kind, **OLD_ROPE, **changes)
    mlx_lm.convert(str(folder), tmp_path / "theirs", quantize=True)
    real, row = compare(tmp_path / "theirs", text, reference=folder, stock=True, **SHORT)
    assert row.model == "mlx_lm.convert -q" and row.kl > 1e-3
    assert figures(row) == pytest.approx(figures(real), rel=2e-3)
    with pytest.raises(InputError, match="unquantized original"):
        compare([], text, reference=tmp_path / "theirs", stock=True)


def test_the_table_the_json_and_the_page_agree(cli, source, converted, text, tmp_path):
    model, page = edited(converted(source(), bits=8), tmp_path / "<i>[b]{{7}}"), tmp_path / "a.html"
    command = "compare", model, "--reference", source(), "--stock", "--text", text, "--windows", 1
    rows, table = json.loads(cli(*command, "--json")[1]), cli(*command, "-o", page)[1]
    html = page.read_text(encoding="utf-8")
    for shown in table, Page(html).text:
        assert model.name in shown and "mlx_lm.convert -q" in shown
        assert all(f"{row[key]:.4f}" in shown for row in rows for key in ("kl", "kl_p99"))
    assert not {"script", "i"} & set(Page(html).tags) and str(tmp_path) not in html
    ours, theirs = np.array(re.findall(r"translate\((\S+) (\S+)\)", html)[:2], float)
    assert (ours > theirs).all()  # larger, so to the right, and closer, so lower on the page


def test_a_point_lies_where_the_ticks_say():
    for axis, scale, values in (
        (linear_axis, float, [2.25, 4.5, 16.0]),
        (linear_axis, float, [4.5]),
        (log_axis, np.log, [0.02, 0.384, 1.8]),
        (log_axis, np.log, [2e-6, 30.0]),
    ):
        found = axis(values)
        ticks, places = zip(*found.ticks, strict=True)
        wanted = np.interp(list(map(scale, values)), list(map(scale, ticks)), places)
        assert found.places == pytest.approx(wanted) and 0 < min(wanted) <= max(wanted) < 1
    assert 0 < log_axis([0.0, 0.1]).places[0] < 0.2


def test_mistakes_are_found_before_any_scoring(source, text, tmp_path):
    other = edited(source(), tmp_path / "other")
    (other / "tokenizer.json").write_text(
        (other / "tokenizer.json").read_text().replace("<|user", "<|")
    )
    for models, settings, said in (
        ([source(), other], {}, "another vocabulary than .*other"),
        ([], {}, "Give a model"),
        ([source()], {"output": text}, r"\.html"),
    ):
        with pytest.raises(InputError, match=said):
            compare(models, text, reference=source(), progress=pytest.fail, **settings)


def test_perplexity_takes_loaded_models_and_a_list_of_strings(source, converted, tmp_path):
    documents, model = [TEXT[:400], TEXT[400:900]], converted(source())
    original = source(**OLD_ROPE)
    (tmp_path / "both.txt").write_text("\n\n".join(documents), encoding="utf-8")
    wanted = figures(perplexity(model, tmp_path / "both.txt", reference=original))
    loaded = load(model)
    loaded[0].train()
    found = figures(perplexity(loaded, documents, reference=mlx_lm.load(str(original))))
    assert found == pytest.approx(wanted, rel=0.05) and found["perplexity"] == wanted["perplexity"]
    assert loaded[0].training and found["context"] == 256
    for arguments, settings, said in (
        ((loaded[0], documents), {}, "the pair"),
        ((loaded, documents), {"kv_bits": 4}, "Give them to `load`"),
        ((loaded, [tmp_path / "both.txt"]), {}, "list of strings"),
        ((loaded, []), {}, "no text"),
    ):
        with pytest.raises(InputError, match=said):
            perplexity(*arguments, **settings)
