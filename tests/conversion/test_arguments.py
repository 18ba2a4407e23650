import inspect

import numpy as np
import pytest

from mlx_hadamard import InputError, convert
from mlx_hadamard.checkpoint.loading import Checkpoint

QUICK = dict(effort="fast", calibration_tokens=16, dry_run=True)


@pytest.mark.parametrize("function", [convert, Checkpoint.open])
def test_an_argument_of_the_wrong_type_is_named(source, tmp_path, function):
    names = inspect.signature(function).parameters
    right = {"model": source()} | ({"output": tmp_path / "out"} if "output" in names else {})
    for name in names:
        for value in object(), b"4", [[4]], {4}, np.ones((2, 2)), 1j:
            with pytest.raises(InputError, match=f"^{name} cannot be"):
                function(**right | {name: value})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("said", "settings"),
    [
        ("overwrite cannot be 'no'", dict(overwrite="no")),
        ("bits cannot be True", dict(bits=True)),
        ("seed must be below", dict(seed=2**64)),
        ("above the limit", dict(calibration_tokens=10**30)),
        ("--bpw must be", dict(bpw=float("nan"))),
        ("--size must be", dict(size=float("inf"))),
        ("output cannot be", dict(output="a\0b")),
        ("output cannot be", dict(output="a" * 300)),
        ("Cannot write", dict(output="a" * 250, dry_run=False)),
        ("Cannot write", dict(output="\udcff", dry_run=False)),
        ("model cannot be", dict(model="~nobody-of-this-name/a")),
    ],
)
def test_an_odd_value_is_refused_in_words(source, tmp_path, monkeypatch, said, settings):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=said):
        convert(**{"model": source(), "output": tmp_path / "out"} | QUICK | settings)


def test_numpys_values_are_taken_as_pythons(source, tmp_path):
    def sizes(**settings):
        return [(x.path, x.bytes) for x in convert(source(), tmp_path / "m", **QUICK | settings)]

    arrays = dict(bits=np.array([3, 4]), group_size=np.int64(32), text_only=np.True_)
    assert sizes(**arrays, layer_bits={"lm_head": np.int8(8)}) == sizes(
        bits=[3, 4], group_size=32, text_only=True, layer_bits={"lm_head": 8}
    )
