"""Loads `serve` through the openai client: odd requests, a crowd of clients, and a draft model.

The model is tiny and seeded. The exit status is 1 if any row misses its target.
"""

import argparse
import contextlib
import copy
import itertools
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai

import mlx_hadamard
import seeded
from measuring import Row, report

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


@contextlib.contextmanager
def _serving(folder: Path, *flags: str) -> Iterator[tuple[openai.OpenAI, int]]:
    command = [sys.executable, "-m", "mlx_hadamard", "serve", str(folder), "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield client_of(server.stdout.readline().split()[-1]), server.pid
        finally:
            server.kill()


def _megabytes(pid: int) -> int:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) * 1024 // 10**6


def _words(rng: random.Random, count: int) -> str:
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz   ", k=count))


def _questions(count: int) -> list[Json]:
    """They share three system prompts, of which one is long. A quarter sample, with a seed."""
    rng = random.Random(0)
    systems = rng.choices([_words(rng, length) for length in (10, 90, 560)], [5, 4, 1], k=count)
    return [
        dict(
            messages=[
                {"role": "system", "content": system},
                {"role": "user", "content": _words(rng, rng.randrange(1, 80))},
            ],
            max_tokens=rng.randrange(4, 48),
            temperature=0.8 * (rng.random() < 0.25),
            seed=index,
            stream=rng.random() < 0.5,
        )
        for index, system in enumerate(systems)
    ]


def _answer(client: openai.OpenAI, question: Json) -> str:
    answer = client.chat.completions.create(model="any", **question)
    if question["stream"]:
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    return answer.choices[0].message.content


def _leave(client: openai.OpenAI, question: Json) -> None:
    """Asks for all that the context holds, and goes after the first chunk or in the silence."""
    endless = question | {"max_tokens": None, "logit_bias": {"1": -100}, "model": "any"}
    if question["stream"]:
        with client.chat.completions.create(**endless) as chunks:
            next(chunks)
    else:
        with contextlib.suppress(openai.APITimeoutError):
            client.chat.completions.create(**endless, timeout=0.3)


def odd(folder: Path, count: int) -> Row:
    with _serving(folder, "--max-tokens", "8") as (client, _):
        before = _answer(client, question := _questions(1)[0])
        requests = itertools.islice(odd_requests(0), count)
        statuses = Counter(status_of(client, *request) for request in requests)
        lives = _answer(client, question) == before
    met = lives and max(statuses) < 500
    return dict(check="odd requests", statuses=dict(statuses), lives=lives, met=met)


def crowd(folder: Path, count: int, clients: int, *flags: str) -> Row:
    """The serial answers come from another process, which has no prompt cache."""
    questions, memory, errors = _questions(count), [], Counter()
    with _serving(folder, *flags, "--prompt-cache-bytes", "0") as (client, _):
        serial = {n: _answer(client, question) for n, question in enumerate(questions) if n % 10}

    def ask(index: int) -> str | None:
        if (index + 1) % (count // 10) == 0:
            memory.append(_megabytes(pid))
        try:
            return (_answer if index in serial else _leave)(client, questions[index])
        except openai.APIError as error:
            errors[type(error).__name__] += 1
            return None

    with _serving(folder, *flags) as (client, pid), ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(ask, range(count)))
    equal = sum(answers[index] == answer for index, answer in serial.items())
    flat = max(memory[5:]) <= 1.1 * max(memory[:5])
    return dict(
        check=" ".join(["crowd", *flags]),
        errors=dict(errors),
        answered=len(serial),
        distinct=len(set(serial.values())),
        equal_to_serial=equal,
        megabytes_at_each_tenth=memory,
        met=not errors and equal == len(serial) and flat,
    )


def drafted(folder: Path, draft: Path, count: int, *flags: str) -> Row:
    questions, answers = [question | {"temperature": 0} for question in _questions(count)], []
    for more in (), ("--draft-model", str(draft)):
        with _serving(folder, *flags, *more) as (client, _):
            answers.append([_answer(client, question) for question in questions])
    equal = sum(a == b for a, b in zip(*answers, strict=True))
    return dict(check=" ".join(["draft", *flags]), answered=count, equal=equal, met=equal == count)


def _rows(args: argparse.Namespace, work: Path) -> Iterator[Row]:
    config = seeded.family_config("qwen2", max_position_embeddings=2048)
    source, text = seeded.write_model(work / "source", config), work / "text.txt"
    text.write_text(_words(random.Random(1), 4096))
    quick = dict(effort="fast", calibration=text, calibration_tokens=2048)
    mlx_hadamard.convert(source, model := work / "model", **quick)
    if "odd" in args.only:
        yield odd(model, args.odd_requests)
    if "crowd" in args.only:
        yield crowd(model, args.requests, args.clients)
    if "packed-crowd" in args.only:
        yield crowd(model, args.requests, args.clients, "--kv-bits", "4")
    if "draft" in args.only:
        mlx_hadamard.convert(source, draft := work / "draft", bits=3, **quick)
        yield from (drafted(model, draft, 100, *flags) for flags in [(), ("--kv-bits", "4")])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    checks = ["odd", "crowd", "packed-crowd", "draft"]
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    parser.add_argument("--odd-requests", type=int, default=2000)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        return int(not all(row["met"] for row in report(_rows(args, Path(work)), args.json)))


if __name__ == "__main__":
    sys.exit(main())
