"""What a trellis checkpoint's own model file calls, when mlx-lm loads it beside this package.

Published checkpoints name this module and `model`, so both must stay as they are.
"""

from typing import Any

import mlx.nn as nn

from .models.acceleration import accelerate
from .models.settings import Config
from .portable.layers import extend
from .portable.model import ModelArgs, rotated_model


class _AcceleratedOnceLoaded(nn.Module):
    def load_weights(self, *args: Any, **kwargs: Any) -> nn.Module:
        super().load_weights(*args, **kwargs)
        if (config := self.__dict__.pop("_pending_config", None)) is not None:
            accelerate(self, config)
        return self


def model(config: Config) -> nn.Module:
    """An empty model, which goes on the kernels when mlx-lm has filled it."""
    empty = rotated_model(ModelArgs(config))
    extend(empty, _AcceleratedOnceLoaded)
    vars(empty)["_pending_config"] = config
    return empty
