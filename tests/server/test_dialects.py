"""Each family's tool calls and reasoning: as a script has them, and as a grammar forces them."""

import contextlib
import json

import jsonschema
import openai
import pytest

from mlx_hadamard.text.calls import read_calls
from support.serving import answered, scripted, serving, speaking

TALK = (
    "{{ tools | tojson if tools }}"
    "{% for m in messages %}{{ m.role }}:{{ m.content or '' }}%s{% endfor %}"
)
IDS = (
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] if id %}"
    "{{ raise_exception('Nine.') if id | length != 9 else id }}{% endfor %}{{ m.tool_calls or '' }}"
)
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|constrain|>"]
FAMILIES = {
    "granite": (TALK.replace("%s", ""), ["<|tool_call|>"]),
    "smollm3": (
        "{# <tool_call> #}" + TALK.replace("%s", ""),
        ["<think>", "</think>", "<tool_call>"],
    ),
    "llama": ("{# ipython #}" + TALK.replace("%s", ""), ["<|python_tag|>"]),
    "mistral": (
        "{# [TOOL_CALLS] #}" + TALK.replace("%s", IDS),
        ["[TOOL_CALLS]", "[THINK]", "[/THINK]"],
    ),
    "qwen": ("{# <tool_call>\n<function= #}" + TALK.replace("%s", ""), ["<think>", "</think>"]),
    "harmony": (TALK.replace("%s", "") + "<|start|>assistant", HARMONY),
}
PORT = {"$ref": "#/$defs/port"}
PARAMETERS = {
    "type": "object",
    "properties": {"port": PORT},
    "required": ["port"],
    "additionalProperties": False,
    "$defs": {"port": {"enum": ["Brest", "29200"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}}
    for name in ("tide", "wind")
]
ARGUMENTS = '{"port": "29200"}'
CALL, TIDE = f'{{"name": "tide", "arguments": {ARGUMENTS}}}', dict(name="tide", arguments=ARGUMENTS)
THOUGHT = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
TO, BODY = " to=functions.tide", f"json<|message|>{ARGUMENTS}<|call|>"
XML = "<parameter=port>\n29200\n</parameter>"
SCRIPTS = [
    ("granite", f"<|tool_call|>[{CALL}, {CALL}]", ("", "", [TIDE] * 2)),
    ("granite", f"<tool_call>[{CALL}]", ("", "", [TIDE])),
    ("smollm3", f"<think>hm</think><tool_call>\n{CALL}\n</tool_call>", ("hm", "", [TIDE])),
    ("smollm3", f"<think>hm</think>{CALL}", ("hm", "", [TIDE])),
    ("smollm3", f"<tool_call>{CALL}</tool_call>Done.", ("", "Done.", [TIDE])),
    ("smollm3", '{"name": "Ann"}', ("", '{"name": "Ann"}', [])),
    ("llama", CALL.replace("arguments", "parameters"), ("", "", [TIDE])),
    ("llama", f"<|python_tag|>{CALL}; {CALL}", ("", "", [TIDE] * 2)),
    ("llama", '{"name": "Ann"}', ("", '{"name": "Ann"}', [])),
    ("llama", f"So {CALL}", ("", f"So {CALL}", [])),
    ("mistral", f"[THINK]hm[/THINK][TOOL_CALLS][{CALL}]", ("hm", "", [TIDE])),
    ("mistral", f"[TOOL_CALLS]tide[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}", ("", "", [TIDE])),
    ("qwen", f"<tool_call>\n<function=tide>\n{XML}\n</function>\n</tool_call>", ("", "", [TIDE])),
    ("harmony", f"{THOUGHT}<|channel|>final<|message|>Noon.", ("hm", "Noon.", [])),
    ("harmony", f"{THOUGHT}<|channel|>commentary{TO} <|constrain|>{BODY}more", ("hm", "", [TIDE])),
    ("harmony", f"{TO}<|channel|>commentary {BODY}", ("", "", [TIDE])),
]  # fmt: skip


@pytest.fixture
def server(source, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(family):
            folder = speaking(source, tmp_path, *FAMILIES[family])
            return stack.enter_context(serving(folder)), folder

        yield start


@pytest.mark.parametrize("family", FAMILIES)
def test_an_answer_is_parted(server, monkeypatch, family):
    say = scripted(*server(family), monkeypatch)
    for script, wanted in (each[1:] for each in SCRIPTS if each[0] == family):
        assert say(script, tools=TOOLS) == (*wanted, "tool_calls" if wanted[2] else "stop"), script


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_call_fits_its_schema(server, family):
    client, settings = server(family)[0], dict(tools=TOOLS, max_tokens=150, temperature=1)
    settings["logit_bias"] = dict.fromkeys(map(str, range(260, 266)), 5)  # no long reasoning
    for seed in range(3):
        choice = {"type": "function", "function": {"name": "wind"}} if seed else "required"
        _, content, calls, reason = answered(
            client, tool_choice=choice, parallel_tool_calls=False, seed=seed, **settings
        )
        assert (content, reason, len(calls)) == ("", "tool_calls", 1)
        assert calls[0]["name"] in (["wind"] if seed else ["tide", "wind"])
        jsonschema.validate(json.loads(calls[0]["arguments"]), PARAMETERS)


def test_before_a_forced_call_the_reasoning_may_spell_its_marker(server, monkeypatch):
    say, thought = scripted(*server("mistral"), monkeypatch), "I need [TOOL_CALLS] here"
    script = f"[THINK]{thought}[/THINK][TOOL_CALLS][{CALL}]"
    assert say(script, tools=TOOLS, tool_choice="required") == (thought, "", [TIDE], "tool_calls")


def turns(call_id):
    return [
        {"role": "user", "content": "?"},
        {"role": "assistant", "tool_calls": [dict(id=call_id, type="function", function=TIDE)]},
        {"role": "tool", "tool_call_id": call_id, "content": "12:04"},
    ]


def test_a_template_that_ignores_calls_gets_them_as_text(server, monkeypatch):
    (say := scripted(*server("granite"), monkeypatch))("", messages=turns("1"), tools=TOOLS)
    assert say.prompt.endswith(f"user:?assistant:<|tool_call|>[{CALL}]tool:12:04")


def test_mistrals_loop_goes_on_with_any_id(server, monkeypatch):
    say = scripted(*server("mistral"), monkeypatch)
    say(f"[TOOL_CALLS]tide[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}", tools=TOOLS)
    assert answered.message.tool_calls[0].id == "abcdefghi"
    say(f"[TOOL_CALLS][{CALL}]", tools=TOOLS)
    say("", messages=turns(own := answered.message.tool_calls[0].id), tools=TOOLS)
    assert say.prompt.endswith(f"12:04{own}")
    say("", messages=turns("call_from_another_server"), tools=TOOLS)
    assert say.prompt.count(say.prompt[-9:]) == 3


def test_the_last_message_can_be_continued(server, monkeypatch):
    client, folder = server("smollm3")
    begun = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "<think>" + "a" * 30},
    ]
    say, extra = scripted(client, folder, monkeypatch), {"continue_final_message": True}
    assert say(" hm</think>so", messages=begun, extra_body=extra) == (" hm", "so", [], "stop")
    assert say.prompt.endswith("a" * 30)
    with pytest.raises(openai.BadRequestError, match="not among the tools"):
        say("", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "rain"}})


@pytest.mark.parametrize(
    ("schema", "text", "wanted"),
    [
        ({"type": ["string", "null"]}, "29200", "29200"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "string"}, "null", "null"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "7", 7),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "[1]", "[1]"),
        ({"type": ["boolean", "null"]}, "True", True),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "object"}, '{"a": 1}', {"a": 1}),
    ],
)
def test_a_bare_argument_gets_its_schemas_type(schema, text, wanted):
    from mlx_lm.tool_parsers.qwen3_coder import parse_tool_call

    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": schema}}}}]
    call = f"<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>"
    (found,) = read_calls(call, parse_tool_call, tools, quoted=False)
    assert json.dumps(found["arguments"]) == json.dumps({"x": wanted})
