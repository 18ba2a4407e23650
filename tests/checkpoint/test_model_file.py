"""A checkpoint's model file holds and imports what its model needs, and no more."""

import builtins
import dis
import re
import types

import pytest

from mlx_hadamard.conversion.write.model_code import MODEL_FILE, model_file_source
from support.models import config_of


def code_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_in(constant)


def undefined_names(source):
    code, namespace = compile(source, MODEL_FILE, "exec"), {"__file__": MODEL_FILE}
    exec(code, namespace)
    steps = (step for each in code_in(code) for step in dis.get_instructions(each))
    used = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    return used - namespace.keys() - vars(builtins).keys()


def test_a_llamas_is_short_and_imports_no_part_of_mlx_lm_but_its_utilities(source, converted):
    text = (converted(source()) / MODEL_FILE).read_text("utf-8")
    assert len(text.splitlines()) < 400 and not undefined_names(text)
    assert re.findall(r"^(?:from|import) (mlx_lm\S*)", text, re.MULTILINE) == ["mlx_lm.utils"]
    assert not re.search("trellis|mlx_vlm|\\brope|round_activations|delta", text, re.IGNORECASE)


@pytest.mark.parametrize(
    ("change", "held", "left_out"),
    [
        (dict(hidden_act="relu"), "_ActivatedMLP", "gated_delta"),
        (dict(base_model_type="mistral", sliding_window=4), "Windowed", "ExactRope"),
        (dict(trellis=[{}]), "unpack_to_8_bits", "mlx_vlm"),
        (dict(activations=[{}]), "round_activations", "TrellisCoded"),
        (dict(vision_config={"depth": 1}), "vision_model", "TrellisCoded"),
        (dict(vision_config={"depth": 1}, trellis=[{}]), "tune_when_loaded", "Windowed"),
    ],
)
def test_each_part_comes_whole_and_alone(source, converted, change, held, left_out):
    config = config_of(converted(source()))
    text = model_file_source(config | change | {"hadamard": config["hadamard"] | change})
    assert held in text and left_out not in text and not undefined_names(text)
