import json
import shutil
from pathlib import Path

import pytest

from mlx_hadamard import InputError, load
from mlx_hadamard.checkpoint.config import read_config
from support.models import TOKENS, config_of

FIXTURES = Path(__file__).parents[1] / "fixtures"


def places(value):
    """Each key below `value` with what holds it. Of a list's entries, one of each form."""
    forms = {str(list(x) if isinstance(x, dict) else 0): i for i, x in enumerate(value)}
    for key in list(value) if isinstance(value, dict) else forms.values():
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("version", [2, 3])
def test_a_value_of_another_type_is_refused_by_name(tmp_path, version):
    config = config_of(FIXTURES / f"format-{version}")
    found = [*places(config["hadamard"]), *places(config.get("quantization", {}))]
    assert len(found) > 20
    for holder, key in found:
        right = holder[key]
        for wrong in 1, 1.5, "1", True, [1], {"a": 1}:
            switched_off = (
                wrong is True and holder is config.get("quantization") and isinstance(right, dict)
            )
            if type(wrong) is not type(right) and not switched_off:
                holder[key] = wrong
                (tmp_path / "config.json").write_text(json.dumps(config))
                with pytest.raises(InputError, match=rf"\.{key} cannot be"):
                    read_config(tmp_path)
        holder[key] = right


def test_keys_that_a_later_release_adds_are_let_through(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-3", tmp_path / "in")
    config = config_of(folder)
    for record in config["hadamard"], config["hadamard"]["modules"][0]:
        record["later"] = {"a": [1]}
    (folder / "config.json").write_text(json.dumps(config))
    assert (load(folder)[0](TOKENS) == load(FIXTURES / "format-3")[0](TOKENS)).all()


@pytest.mark.parametrize(
    ("said", "change"),
    [
        ("hadamard is missing", lambda config: config.pop("hadamard")),
        ("hadamard.modules is missing", lambda config: config["hadamard"].pop("modules")),
        ("model_type must be", lambda config: config.update(model_type="llama")),
        ("Upgrade", lambda config: config.update(hadamard={"format_version": 99})),
    ],
)
def test_a_record_that_does_not_fit_its_model_is_refused(tmp_path, said, change):
    config = config_of(FIXTURES / "format-1")
    change(config)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=said):
        load(tmp_path)
