import itertools
import json

import numpy as np
import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.engine.generation import Generator, Sampling
from mlx_hadamard.evaluate.perplexity import read_windows
from mlx_hadamard.text import windows
from support.models import TEXT, edited

CHINESE = "".join(np.random.default_rng(0).choice(list("山水日月天地人大小，。"), 9000))
TEXTS = {"spaces": TEXT * 3, "none": CHINESE, "one": "a " + CHINESE, "a run": "x" + "=" * 9000}


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel, pre_tokenizers.Metaspace])
@pytest.mark.parametrize("name", TEXTS)
def test_pieces_give_the_tokens_of_one_pass_and_read_no_text_twice(monkeypatch, splitter, name):
    text, inner = TEXTS[name], Tokenizer(models.BPE())
    bytewise = splitter is pre_tokenizers.ByteLevel
    inner.pre_tokenizer = splitter(add_prefix_space=False) if bytewise else splitter()
    trainer = trainers.BpeTrainer(vocab_size=120, max_token_length=9, show_progress=False)
    inner.train_from_iterator([text[:2000]], trainer)
    tokenizer = TokenizerWrapper(PreTrainedTokenizerFast(tokenizer_object=inner))
    wanted, sizes, call = tokenizer.encode(text), [], PreTrainedTokenizerFast.__call__
    monkeypatch.setattr(windows, "_PIECE_CHARACTERS", 501)
    monkeypatch.setattr(windows, "_MARGIN", 50)
    monkeypatch.setattr(
        PreTrainedTokenizerFast,
        "__call__",
        lambda self, piece, **rest: sizes.append(len(piece)) or call(self, piece, **rest),
    )
    assert windows.tokenize([text], tokenizer).tolist() == wanted
    assert len(text) <= sum(sizes) < 1.3 * len(text)
    chunks = (text[at : at + 37] for at in range(0, len(text), 37))
    assert windows.tokenize(chunks, tokenizer).tolist() == wanted


@pytest.mark.parametrize("fast", [True, False])
def test_an_endless_text_is_read_as_far_as_is_needed(source, monkeypatch, fast):
    tokenizer = Checkpoint.open(source()).tokenizer()
    monkeypatch.setattr(type(tokenizer._tokenizer), "is_fast", fast)
    chunks = itertools.repeat(TEXT, 1000)
    found = windows.tokenize(chunks, tokenizer, 5000)
    assert found[:5000].tolist() == tokenizer.encode(TEXT * 2)[:5000] and len(list(chunks)) > 950


def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(source, tmp_path):
    folder = edited(source(), tmp_path / "in")
    inner = Tokenizer.from_file(str(folder / "tokenizer.json"))
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    inner.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    records = ({"messages": [{"role": "user", "content": x}]} for x in ("ab", "cdefgh", "i"))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    checkpoint = Checkpoint.open(folder)
    tokenizer = checkpoint.tokenizer()
    rows = read_windows([checkpoint], tokenizer, text=tmp_path / "a.jsonl", context=5, windows=None)
    assert tokenizer.batch_decode(rows) == ["<s>ab\n\n", "<s>cdef", "<s>gh\n\n"]

    generator = Generator.open(checkpoint, Sampling())
    for text, template in ("a", True), ("a", False), ("<s>a", False):
        prompt = generator.encode([{"role": "user", "content": text}], template)
        assert tokenizer.decode(prompt) == "<s>a"
