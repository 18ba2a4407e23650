import json

import numpy as np
import pytest

from mlx_hadamard import InputError, load
from mlx_hadamard.checkpoint.config import read_config
from mlx_hadamard.checkpoint.loading import Checkpoint
from support.models import TOKENS, config_of, edited

ODD_VALUES = [
    None,
    -1,
    0,
    3,
    10**12,
    1.5,
    "x",
    [],
    [1],
    {},
    {"rope_type": 7},
    {"full_attention": 2},
    True,
]


@pytest.mark.parametrize("seed", range(60))
def test_any_one_wrong_value_loads_or_is_refused_in_words(source, tmp_path, seed):
    rng = np.random.default_rng(seed)
    folder = source(["llama", "gpt2", "qwen3_moe"][seed % 3])
    key = rng.choice(
        sorted({*config_of(folder), "text_config", "quantization_config", "model_file"})
    )
    value = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    changed = edited(folder, tmp_path / "in", config=lambda config: config.update({key: value}))
    try:
        model = Checkpoint.open(changed).model()
    except InputError as error:
        assert 20 < len(str(error)) < 500
    else:
        assert model(TOKENS).shape == (2, 24, 260)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_json_files_as_windows_saves_them(source, converted, tmp_path, encoding):
    folder = edited(source(), tmp_path / "in")
    for name in "config.json", "tokenizer_config.json":
        text = json.dumps(json.loads((folder / name).read_text()), indent=2)
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_config(folder) == read_config(source())
    model, tokenizer = load(converted(folder))
    assert (
        model(TOKENS) == load(converted(source()))[0](TOKENS)
    ).all() and tokenizer.eos_token == "</s>"


@pytest.mark.parametrize(
    "key", ["num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads"]
)
def test_an_absurd_size_is_refused_before_anything_is_built(source, tmp_path, key):
    with pytest.raises(InputError, match=f"{key} is 1000000000, above the limit"):
        load(edited(source(), tmp_path / "in", config=lambda config: config.update({key: 10**9})))


@pytest.mark.parametrize("theta", ["nan", "inf"])
def test_a_rope_base_that_is_not_finite_is_named(source, tmp_path, theta):
    rope = {"rope_parameters": {"rope_theta": float(theta)}}
    with pytest.raises(InputError, match=f"rope_theta cannot be {theta}"):
        load(edited(source(), tmp_path / "in", config=lambda config: config.update(rope)))


def test_an_oversized_config_or_header_is_refused_unread(source, tmp_path):
    folder = edited(source(), tmp_path / "in")
    (folder / "model.safetensors").write_bytes((1 << 40).to_bytes(8, "little") + b"{}")
    with pytest.raises(InputError, match="header is above the limit"):
        load(folder)
    with (folder / "config.json").open("ab") as file:
        file.truncate(65 << 20)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        load(folder)
