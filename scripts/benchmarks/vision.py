"""Measures conversions of SmolVLM on questions about images, in mlx-vlm and nothing else.

The images are those in scikit-image's `skimage/data`, each read as one tile. The source describes
each, and every model is scored on that conversation. Then every model answers one question about
each. Weights are unpacked to float32, which changes no value and is much quicker on a CPU.
"""

import argparse
import hashlib
import json
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_vlm import apply_chat_template, load, stream_generate
from mlx_vlm.quant_utils import dequantize_model
from mlx_vlm.utils import get_model_path, prepare_inputs

# By file, a question and the words of which a right answer has one.
QUESTIONS = {
    "astronaut.png": ("What color is the person's suit?", ("orange",)),
    "chelsea.png": ("What animal is this?", ("cat", "tabby", "kitten")),
    "coffee.png": ("What drink is in the cup?", ("coffee", "espresso")),
    "coins.png": ("What are these objects?", ("coin",)),
    "horse.png": ("What animal is this?", ("horse",)),
    "motorcycle_left.png": ("What vehicle is this?", ("motorcycle", "motorbike")),
    "page.png": ("What is the heading?", ("segmentation",)),
    "rocket.jpg": ("What stands between the towers?", ("rocket",)),
}
DESCRIBE = "Describe this image in detail."
DESCRIPTION_TOKENS, ANSWER_TOKENS = 64, 12
_SEEN: dict[bytes, mx.array] = {}


class RememberedTower(nn.Module):
    """Computes once what the same weights make of the same pixels, for all the models."""

    def __init__(self, tower: nn.Module) -> None:
        super().__init__()
        self.tower, self.digest = tower, hashlib.sha256()
        for _, tensor in sorted(tree_flatten(tower.parameters())):
            self.digest.update(np.array(tensor).tobytes())

    def __call__(self, pixels: mx.array, **settings: Any) -> list[mx.array]:
        key = self.digest.digest() + hashlib.sha256(np.array(pixels).tobytes()).digest()
        if key not in _SEEN:
            _SEEN[key] = self.tower(pixels, **settings)[0]
            mx.eval(_SEEN[key])
        return [_SEEN[key]]


class Model:
    def __init__(self, name: str) -> None:
        model, self.processor = load(name, trust_remote_code=False)
        model.set_dtype(mx.float32)
        self.model = dequantize_model(model)
        mx.eval(self.model.parameters())
        self.model.vision_model = RememberedTower(self.model.vision_model)
        self.processor.image_processor.do_image_splitting = False
        self.bytes = sum(x.stat().st_size for x in get_model_path(name).glob("*.safetensors"))

    def _prompt(self, question: str) -> str:
        return apply_chat_template(self.processor, self.model.config, question, num_images=1)

    def answer(self, image: Path, question: str, most: int) -> str:
        settings = dict(image=[str(image)], max_tokens=most, temperature=0.0)
        steps = stream_generate(self.model, self.processor, self._prompt(question), **settings)
        return "".join(step.text for step in steps)

    def log_probabilities(self, image: Path, description: str) -> tuple[np.ndarray, np.ndarray]:
        """At each position of the prompt, and at each that predicts a token of the description."""
        prompt = self._prompt(DESCRIBE)
        alone, whole = (
            prepare_inputs(self.processor, images=[str(image)], prompts=text)
            for text in (prompt, prompt + description)
        )
        logits = self.model(whole["input_ids"][:, :-1], whole["pixel_values"]).logits[0]
        rows = np.array(logits, np.float64)
        rows -= rows.max(axis=-1, keepdims=True)
        rows -= np.log(np.exp(rows).sum(axis=-1, keepdims=True))
        start = alone["input_ids"].shape[1] - 1
        return rows[:start], rows[start:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder that has the images")
    parser.add_argument("source")
    parser.add_argument("conversions", nargs="+")
    args = parser.parse_args()
    mx.set_cache_limit(256 << 20)
    descriptions: dict[str, str] = {}
    wanted: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for name in args.source, *args.conversions:
        model, answers, on_prompts, on_answers = Model(name), {}, [], []
        for file, (question, _) in QUESTIONS.items():
            image = args.images / file
            if file not in descriptions:
                descriptions[file] = model.answer(image, DESCRIBE, DESCRIPTION_TOKENS)
            found = model.log_probabilities(image, descriptions[file])
            pairs = zip(wanted.setdefault(file, found), found, strict=True)
            for kls, (p, q) in zip((on_prompts, on_answers), pairs, strict=True):
                kls += (np.exp(p) * (p - q)).sum(axis=-1).tolist()
            answers[file] = model.answer(image, question, ANSWER_TOKENS).strip()
        right = [any(x in answers[file].lower() for x in QUESTIONS[file][1]) for file in answers]
        row = dict(model=name, megabytes=model.bytes / 1e6, tokens=len(on_answers))
        row |= dict(kl=np.mean(on_answers), kl_with_prompts=np.mean(on_prompts + on_answers))
        print(json.dumps(row | dict(right=sum(right), answers=answers)), flush=True)
        del model


if __name__ == "__main__":
    main()
