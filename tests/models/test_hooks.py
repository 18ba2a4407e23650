import mlx.core as mx
import mlx.nn as nn
import pytest

from mlx_hadamard.checkpoint.loading import Checkpoint
from mlx_hadamard.conversion.source.trace import trace
from mlx_hadamard.models.hooks import hooked
from support.models import TOKENS


def test_hooks_end_with_their_statement_even_after_an_error():
    layer, tokens = nn.Embedding(4, 8), mx.array([1])
    with pytest.raises(KeyError), hooked([(layer, lambda *_: "head")], [(layer, lambda *_: "row")]):
        assert (layer.as_linear(None), layer(tokens)) == ("head", "row")
        raise KeyError
    assert type(layer) is nn.Embedding and mx.array_equal(layer(tokens), layer.weight[1:2])


def test_a_model_is_the_same_after_its_survey(source):
    model = Checkpoint.open(source("mixtral")).plain_model()
    before = model(TOKENS)
    assert trace(model) == trace(model) and mx.array_equal(model(TOKENS), before)
