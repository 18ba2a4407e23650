"""What `mlx_lm.convert -q` would make of a checkpoint, without writing it."""

import contextlib
import io
from dataclasses import asdict, dataclass

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map_with_path
from mlx_lm.convert import MODEL_CONVERSION_DTYPES
from mlx_lm.utils import quantize_model

from ..checkpoint.loading import Checkpoint
from ..kernels import Scheme

_DEFAULT = Scheme(4, 64)


@dataclass(frozen=True)
class StockRounded(Checkpoint):
    """Its weights are lazy, so each is rounded when it is first used."""

    scheme: Scheme = _DEFAULT

    def _cast(self, model: nn.Module) -> nn.Module:
        """mlx-lm goes by the dtype that the config states, and not by the tensors'."""
        name = self.config.get("torch_dtype") or (self.config.get("text_config") or {}).get("dtype")
        allowed = getattr(model, "cast_predicate", lambda _: True)

        def cast(path: str, x: mx.array) -> mx.array:
            wanted = allowed(path) and mx.issubdtype(x.dtype, mx.floating)
            return x.astype(getattr(mx, str(name))) if wanted else x

        if name in MODEL_CONVERSION_DTYPES:
            model.update(tree_map_with_path(cast, model.parameters()))
        return model

    def plain_model(self) -> nn.Module:
        model = self._cast(super().plain_model())
        with contextlib.redirect_stdout(io.StringIO()):
            return quantize_model(model, {}, **asdict(self.scheme))[0].eval()
