import numpy as np
import pytest

from mlx_hadamard import perplexity
from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.evaluate.probes import probe
from support.models import edited
from support.pages import Page


def probed(model, reference):
    return probe(Checkpoint.open(model), Checkpoint.open(reference), np.arange(4, 260))


def test_an_error_is_laid_at_the_block_that_makes_it(source, tmp_path):
    def spoil(weights):
        weights["model.layers.0.mlp.down_proj.weight"] *= 1.5

    first, second = probed(edited(source(), tmp_path / "spoilt", spoil), source())
    assert first.own_error > 0.1 and second.own_error < 1e-5
    assert second.total_error > 0.05


@pytest.mark.filterwarnings("ignore:The embedding is untied")
@pytest.mark.parametrize("rotation", ["online", "fused"])
def test_rotation_alone_shows_no_error(source, converted, rotation):
    blocks = probed(converted(source(), quantize=False, rotation=rotation), source())
    assert len(blocks) == 2 and max(max(b.own_error, b.total_error) for b in blocks) < 1e-3
    if rotation == "online":
        assert all(b.outlier_after < 0.6 * b.outlier_before for b in blocks)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_moe", "gemma4_text"])
def test_the_page_holds_the_figures_and_keeps_text_as_text(
    cli, source, converted, text, tmp_path, kind
):
    model, prompt = (
        edited(converted(source(kind)), tmp_path / "<i>model"),
        "<script>x</script> {{ 6 * 7 }}",
    )
    settings = "--reference", source(kind), "--text", text, "--windows", 1, "--prompt", prompt
    status, _, errors = cli("report", model, "-o", tmp_path / "report.html", *settings)
    assert status == 0, errors
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    score = perplexity(model, text, windows=1, reference=source(kind))
    assert f"{score.kl:.4f}" in page.text and f"{score.perplexity:.2f}" in page.text
    assert prompt in page.text and "<i>model" in page.text and str(tmp_path) not in page.text
    assert not {"script", "i"} & set(page.tags) and page.links == ["data:,"]
    assert page.tags.count("rect") == 4 * (4 if kind == "gemma4_text" else 2)


def test_the_report_overwrites_nothing_but_a_page(cli, source, text):
    status, _, errors = cli("report", source(), "--reference", source(), "--text", text, "-o", text)
    assert status == 1 and ".html" in errors
