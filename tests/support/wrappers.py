"""Seeded vision models, from the layouts that `checks/vision.py --record` saved."""

import copy
import json

from support.recorded import wrappers as seeded_wrappers
from support.recorded.wrappers import END, IMAGE, SIDE, START

RECORD = json.loads(seeded_wrappers.RECORD.read_text())
_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_SPECIALS = {IMAGE: "<image>", START: "<fake_token_around_image>", END: "<global-img>"}


def _add_processor(folder):
    """That of Idefics3. The last three bytes of the vocabulary become its special tokens."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    tokenizer["model"]["vocab"] = {_SPECIALS.get(i, token): i for token, i in vocabulary.items()}
    added += [added[0] | {"id": i, "content": token} for i, token in sorted(_SPECIALS.items())]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    size, kind = {"longest_edge": SIDE}, {"processor_class": "Idefics3Processor"}
    images = dict(image_processor_type="Idefics3ImageProcessor", do_image_splitting=False)
    images |= dict(size=size, max_image_size=size)
    (folder / "preprocessor_config.json").write_text(json.dumps(images | kind))
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 16} | kind))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)


def write_wrapper(folder, kind):
    saved = copy.deepcopy(RECORD[kind])
    seeded_wrappers.write(folder, saved["config"], saved["shapes"])
    if kind == "idefics3":
        _add_processor(folder)
    return folder
