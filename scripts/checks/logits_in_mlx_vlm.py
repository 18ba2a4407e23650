"""Saves the logits that mlx-vlm gives for each folder. It imports nothing of this package.

`vision.py` runs it. The prompt is read at once, then a few tokens at a time, then singly,
because mlx-vlm takes other paths for short inputs.
"""

import argparse
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_vlm.models.cache import make_prompt_cache
from mlx_vlm.utils import load_model

_STEPS = (4, 1, 1)


def logits(model: nn.Module, prompt: dict[str, np.ndarray]) -> np.ndarray:
    others = {name: mx.array(x) for name, x in prompt.items()}
    tokens, pixels = others.pop("input_ids"), others.pop("pixel_values", None)
    cache, at = make_prompt_cache(model.language_model), tokens.shape[1] - sum(_STEPS)
    pieces = [model(tokens[:, :at], pixels, mask=None, cache=cache, **others).logits]
    for step in _STEPS:
        pieces.append(model.language_model(tokens[:, at : at + step], cache=cache).logits)
        at += step
    return np.array(mx.concatenate(pieces, axis=1)[0].astype(mx.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", type=Path, help="an .npz file of the model's inputs")
    parser.add_argument("folders", type=Path, nargs="+", help="each gets a logits.npy")
    args = parser.parse_args()
    prompt, errors = dict(np.load(args.prompt)), {}
    for folder in args.folders:
        try:
            model = load_model(folder, trust_remote_code=True)
            np.save(folder / "logits.npy", logits(model, prompt))
        except Exception as error:
            errors[folder.name] = " ".join(repr(error).split())[:200]
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
