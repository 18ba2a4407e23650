"""An openai client, and seeded requests that are odd in one field each."""

import copy
import itertools
import random
from collections.abc import Iterator
from typing import Any

import openai

Json = dict[str, Any]
CHAT, TEXT = "/chat/completions", "/completions"
_FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_COMMON = dict(
    model="any", stream=False, stream_options={"include_usage": True}, n=1, stop=["zzz"], seed=1,
    max_tokens=3, max_completion_tokens=3, temperature=0.8, top_p=0.9, top_k=50, min_p=0.01,
    xtc_probability=0.5, xtc_threshold=0.1, logit_bias={"7": 1.5}, repetition_penalty=1.1,
    repetition_context_size=9, presence_penalty=0.1, presence_context_size=9,
    frequency_penalty=0.1, frequency_context_size=9, num_draft_tokens=2, logprobs=True,
    top_logprobs=2, user="u",
)  # fmt: skip
_VALID = {
    TEXT: _COMMON | dict(prompt=["hi", [5, 6]], echo=False, suffix="", best_of=1),
    CHAT: _COMMON | dict(
        messages=[
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "assistant", "content": "So", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "7"},
        ],
        tools=[{"type": "function", "function": _FUNCTION}], tool_choice="none",
        parallel_tool_calls=True, response_format={"type": "text"}, reasoning_effort="low",
        chat_template_kwargs={"enable_thinking": False}, role_mapping={"user": "U: "},
    ),
}  # fmt: skip
_MISSING = object()
_WRONG_TYPES = ["", "x", True, False, 2, 0.5, [], [None], [[]], ["x"], [2], {}, {"x": None}]
_OUT_OF_RANGE = {
    int: [0, -1, -2, 21, 260, 10**6, 2**31, 2**64, -(2**70), 10**400],
    float: [0, -1, 1, 1.5, 1e-45, 1e-300, 1e6, -1e6, 1e38, 1e308, 10**400],
    str: ["", " ", "\0", "é" * 2000, "x" * 100_000, "<s></s>"],
    list: [[], [""], ["x"] * 200, [-1], [260], [[2**64]]],
    dict: [{}, {"260": 1}, {"-1": 1}, {"9" * 30: 1}, {"7": 1e300}, {"tokenize": True}],
    bool: [True, False],
}


def _places(value: Any, path: tuple = ()) -> Iterator[tuple[tuple, Any]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key), inner
            yield from _places(inner, (*path, key))


def odd_requests(seed: int) -> Iterator[tuple[str, Json]]:
    """Each field in turn, at any depth: missing, null, of the wrong type, and out of range.

    After the first round, only the last two have anything new to try.
    """
    rng = random.Random(seed)
    places = [(route, *place) for route, body in _VALID.items() for place in _places(body)]
    for way in itertools.chain(range(4), itertools.cycle([2, 3])):
        for route, (*outer, key), usual in places:
            body = holder = copy.deepcopy(_VALID[route]) | {"stream": rng.random() < 0.3}
            for step in outer:
                holder = holder[step]
            wrong = [x for x in _WRONG_TYPES if type(x) is not type(usual)]
            holder[key] = rng.choice([[_MISSING], [None], wrong, _OUT_OF_RANGE[type(usual)]][way])
            if holder[key] is _MISSING:
                del holder[key]
            yield route, body


def status_of(client: openai.OpenAI, route: str, body: Json) -> int:
    """An error in a stream counts as 500, and so does one that lacks OpenAI's shape."""
    try:
        if body.get("stream") is True:
            kind = openai.Stream[object]
            list(client.post(route, body=body, cast_to=object, stream=True, stream_cls=kind))
        else:
            client.post(route, body=body, cast_to=object)["choices"]
    except openai.APIStatusError as error:
        return error.status_code if error.type and error.body["message"] else 500
    except openai.APIConnectionError:
        raise
    except openai.APIError:
        return 500
    return 200


def client_of(url: str, key: str = "none") -> openai.OpenAI:
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, http_client=direct, timeout=300, max_retries=0)
