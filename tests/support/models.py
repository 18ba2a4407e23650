"""Helpers for tests that run whole models."""

import json
import shutil

import mlx.core as mx
import mlx_lm.utils
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from support.oracle import kl

_SENTENCE = "the a café river quietly 7 über measures, stone. Light falls on\nwide fields {x} of"
TEXT = " ".join(np.random.default_rng(0).choice(_SENTENCE.split(" "), 600)) + "\n"
PROSE = (  # it shares no word with TEXT
    "When spring came, their oldest boat was hauled ashore for mending. Nobody had expected its "
    "timbers to last another winter, yet only three needed replacing, and those were near her "
    "stern, where rain collects under coiled ropes every autumn."
)
OLD_ROPE = dict(rope_parameters=None, rope_theta=500.0)  # the only form that mlx-lm reads
TOKENS = mx.array([[4 + byte for byte in TEXT.encode()[:24]], list(range(230, 254))])


def stock(folder):
    """The model as mlx-lm alone loads it."""
    return mlx_lm.utils.load_model(folder, trust_remote_code=True)[0]


def cached_logits(model, tokens=TOKENS, prompt=12):
    """The logits of a prompt, and then of one token at a time."""
    cache = make_prompt_cache(model)
    pieces = [tokens[:, :prompt], *(tokens[:, i : i + 1] for i in range(prompt, tokens.shape[1]))]
    return mx.concatenate([model(piece, cache=cache) for piece in pieces], axis=1)


def mean_kl(original, other, tokens=TOKENS):
    return kl(original(tokens), other(tokens)).mean()


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def weights_of(folder):
    weights = {}
    for path in folder.glob("*.safetensors"):
        weights |= mx.load(str(path))
    mx.eval(weights)
    return weights


def edited(folder, target, weights=None, config=None):
    """A copy of a one-file model, after `weights` and `config` have changed their dictionaries."""
    shutil.copytree(folder, target)
    if weights:
        tensors = weights_of(folder)
        weights(tensors)
        mx.save_safetensors(str(target / "model.safetensors"), tensors)
    if config:
        settings = config_of(folder)
        config(settings)
        (target / "config.json").write_text(json.dumps(settings))
    return target
