import json

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.model_file.adapters import guarded
from support.models import TOKENS
from support.oracle import normal


def write_adapter(folder, trained_on, keys=None, **recorded):
    """What `mlx_lm.lora` saves. Returns the logits of `trained_on` with the adapter."""
    checkpoint = Checkpoint.open(trained_on)
    model = guarded(checkpoint.plain_model(), checkpoint.config, trained_on).freeze()
    settings = {"rank": 4, "scale": 2.0, "dropout": 0.0, "keys": keys}
    linear_to_lora_layers(model, 1, settings)
    shapes = {name: x.shape for name, x in tree_flatten(model.trainable_parameters())}
    weights = {name: 0.1 * normal(*shapes[name], seed=n) for n, name in enumerate(shapes)}
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    config = {"model": str(trained_on), "num_layers": 1, "lora_parameters": settings} | recorded
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return model.update(tree_unflatten(list(weights.items())))(TOKENS)
