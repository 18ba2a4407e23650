"""One short run on real weights, which it downloads once (270 MB)."""

import json

from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.text.windows import tokenize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
PROSE = (
    "The old bridge crossed the river at its narrowest point, and for two hundred years every cart "
    "that came to market had to wait its turn there. When the railway arrived, the town built a "
    "second bridge of iron, and the first was left to walkers, anglers and a family of herons."
)


def test_a_converted_chat_model_stays_close_and_answers(cli, tmp_path):
    output, text = tmp_path / "out", tmp_path / "prose.txt"
    text.write_text(PROSE)
    quick = "--effort", "fast", "--calibration-tokens", 1024, "--json"
    status, printed, errors = cli("convert", MODEL, "--revision", REVISION, "-o", output, *quick)
    assert status == 0, errors
    assert 4.5 < json.loads(printed)["bits_per_weight"] < 4.59

    against = "--reference", Checkpoint.open(MODEL, revision=REVISION).folder
    score = json.loads(cli("perplexity", output, "--text", text, *against, "--json")[1])
    assert score["kl"] < 0.15 and score["perplexity"] < 1.3 * score["reference_perplexity"]
    status, answer, _ = cli(
        "generate", output, "--prompt", "What is the capital of France?", "-m", 16
    )
    assert status == 0 and "Paris" in answer


def test_a_long_text_read_in_pieces_has_the_tokens_of_one_pass():
    tokenizer = Checkpoint.open(MODEL, revision=REVISION).tokenizer()
    text = "".join(f"{PROSE[i % 97 :]} {i**3}é日本語{' ' * (i % 5)}\n\n" for i in range(900))
    assert tokenize([text], tokenizer).tolist() == tokenizer.encode(text, add_special_tokens=False)
