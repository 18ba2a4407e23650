import mlx.core as mx
import pytest
from mlx_lm.models.cache import make_prompt_cache

from mlx_hadamard import load
from mlx_hadamard.cache.rewinding import Snapshot
from support.models import TOKENS
from support.oracle import assert_close

LONG = mx.tile(TOKENS[:1], (1, 4))


@pytest.mark.parametrize(
    ("kind", "bits", "prompt", "taken"),  # if they came one by one, and if together
    [
        ("llama", None, 20, (3, 3)),
        ("llama", 2, 50, (3, 3)),
        ("llama", 2, 76, (5, 5)),  # the fourth token has others packed
        ("gemma3_text", None, 6, (5, 3)),  # the window fills meanwhile
        ("gemma3_text", None, 20, (5, 3)),
        ("gemma4_text", None, 20, (5, 3)),
        ("qwen3_5", None, 20, (5, 3)),
    ],
)
@pytest.mark.parametrize("together", [False, True])
def test_tokens_that_are_fed_again_give_the_same_logits(
    source, kind, bits, prompt, taken, together
):
    def fed(tokens):
        pieces = [tokens] if together else mx.split(tokens, tokens.shape[1], axis=1)
        mx.eval(logits := mx.concatenate([model(x, cache=cache) for x in pieces], axis=1))
        return logits

    model, taken = load(source(kind), kv_bits=bits)[0], taken[together]
    model(LONG[:, :prompt], cache=(cache := make_prompt_cache(model)))
    snapshot, first = Snapshot(cache, 5), fed(LONG[:, prompt : prompt + 5])
    assert snapshot.rewind(5, 0) == 0 and snapshot.rewind(5, 3) == taken
    other = Snapshot(cache, 4)
    fed(TOKENS[1:, :4])
    assert other.rewind(4, 4) == 4
    assert_close(fed(LONG[:, prompt + 5 - taken : prompt + 5]), first[:, -taken:], 1e-4)
