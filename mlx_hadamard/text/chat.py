"""Puts messages through a chat template, in the form that this template reads.

Templates disagree on what a message holds, and few of them raise when it holds something else: they
print Python's spelling of a list or of None, or leave the text out. So the result is checked.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..errors import InputError, first_line

# Its "content" is a string, None, or a list of parts that each have a "text".
Message = dict[str, Any]


class Rendered(NamedTuple):
    messages: list[Message]  # as the template took them
    text: str


def texts_of(message: Message) -> list[str]:
    content = message["content"] or []
    return [content] if isinstance(content, str) else [part["text"] for part in content]


def functions_of(message: Message) -> list[dict[str, Any]]:
    """The functions that a message calls, each with its "name" and "arguments"."""
    return [call.get("function") or call for call in message.get("tool_calls", ())]


def _as_string(message: Message) -> Message:
    return message | {"content": "".join(texts_of(message))}


def _as_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": text} for text in texts_of(message)]}


def _with_parsed_arguments(message: Message) -> Message:
    """OpenAI's files hold a call's arguments as a string of JSON. Most templates want an object."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call, function in zip(message["tool_calls"], functions_of(message), strict=True):
        with contextlib.suppress(TypeError, ValueError, KeyError):
            function = function | {"arguments": json.loads(function["arguments"])}
        calls.append(call | {"function": function} if call.get("function") else function)
    return message | {"tool_calls": calls}


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    parsed = list(map(_with_parsed_arguments, messages))
    for form in [parsed] if parsed == messages else [parsed, messages]:
        yield form
        if (strings := list(map(_as_string, form))) != form:
            yield strings


def _spells_values(found: Rendered, plain: str) -> bool:
    """Whether the template printed a part or a null as it is. `plain` has neither."""
    contents = [message["content"] for message in found.messages]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    spelled = [text for x in parts for text in (repr(x), json.dumps(x, ensure_ascii=False))]
    nulls = ("None", "null") if None in contents else ("[]",) if [] in contents else ()
    return any(found.text.count(text) > plain.count(text) for text in (*spelled, *nulls))


def render(messages: list[Message], tokenizer: TokenizerWrapper, **settings: Any) -> Rendered:
    """The messages in the first form that loses the least of their text."""
    texts = [text.strip() for message in messages for text in texts_of(message) if text.strip()]
    wanted = texts + [str(call.get("name", "")) for each in messages for call in functions_of(each)]
    results: list[Rendered] = []
    errors: list[Exception] = []

    def attempt(form: list[Message]) -> None:
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False, **settings)
            results.append(Rendered(form, text))
        except Exception as error:  # a template may raise anything
            errors.append(error)

    def kept(found: Rendered) -> int:
        return sum(text in found.text for text in wanted)

    for form in _forms(messages):
        attempt(form)
    if results and max(map(kept, results)) < len(wanted):  # it may loop over a string's letters
        attempt(list(map(_as_parts, results[0].messages)))
    strings = (x.text for x in results if all(isinstance(m["content"], str) for m in x.messages))
    plain = next(strings, "".join(wanted))
    sound = [found for found in results if not _spells_values(found, plain)]
    if not sound and errors:
        raise InputError(first_line(errors[-1]))
    if texts and not any(map(kept, sound)):  # it may have escaped the text, or taken reasoning out
        del results[:]
        attempt([message | {"content": ""} for message in messages])
        sound = [found for found in sound if found.text not in (blank.text for blank in results)]
    if not sound:
        raise InputError("It leaves out the text of the messages.")
    return max(sound, key=kept)


def template_problem(tokenizer: TokenizerWrapper) -> str | None:
    """Why the chat template cannot take one plain message from a user, if there is a template."""
    try:
        if tokenizer.has_chat_template:
            render([{"role": "user", "content": "Good morning"}], tokenizer)
    except InputError as error:
        return str(error)
    return None
