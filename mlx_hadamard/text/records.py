"""Turns one record of a data set into a document, whichever common layout it has."""

import json
from collections.abc import Collection
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..errors import InputError, first_line
from .chat import Message, functions_of, render, texts_of

_CONVERSATIONS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "output", "response")
_QUESTIONS = ("instruction", "input", "context")  # Alpaca's and Dolly's, in the order they join in
FIELDS = ("text", *_CONVERSATIONS, "prompt", *_QUESTIONS, *_ANSWERS, "system", "tools")
LAYOUTS = (
    '"text", "messages", "conversations", "prompt" and "completion", or "instruction" and "output"'
)
# ShareGPT's names for the speakers.
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_unicode(text: str, subject: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise InputError(f"{subject} holds half of a surrogate pair, {half}. Remove it.") from None


def has_layout(names: Collection[str]) -> bool:
    """Whether these fields can make a document."""
    asks, answers = {"prompt", "instruction"} & set(names), set(_ANSWERS) & set(names)
    return bool({"text", *_CONVERSATIONS} & set(names) or (asks and answers))


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def _stated(fields: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each record every key that any record has, as null."""
    return {key: value for key, value in fields.items() if value is not None}


def _parsed(fields: dict[str, Any], key: str) -> Any:
    """A table's cell holds a list as a string of JSON."""
    value = fields.get(key)
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f'has "{key}" that are not JSON: {first_line(error)}.') from None


def _parts(content: list[Any]) -> list[dict[str, Any]]:
    parts = []
    for part in content:
        part = {"text": part} if isinstance(part, str) else part
        if isinstance(part, dict) and (part.get("type") or "text") not in _TEXT_PARTS:
            raise InputError(
                f"has a part of the type {part['type']!r}, and only text can be read. "
                "Remove that part, or the record."
            )
        if not isinstance(part, dict) or not isinstance(part.get("text"), str):
            raise InputError('has a part of a message without a "text" string.')
        parts.append(_stated(part) | {"type": "text", "text": unix_lines(part["text"])})
    return parts


def _message(turn: Any) -> Message:
    if is_turn(turn) and "role" not in turn:
        turn = {
            "role": turn["from"],
            "content": turn["value"],
            "tool_calls": turn.get("tool_calls"),
        }
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        raise InputError('has a message without a "role", or without "from" and "value".')
    speaker = turn["role"].strip().lower()
    turn = turn | {"role": _ROLES.get(speaker, speaker)}
    content, calls = turn.get("content"), turn.get("tool_calls") or []
    if not calls and turn.get("function_call"):  # OpenAI's older form of one call
        calls = [{"type": "function", "function": turn.pop("function_call")}]
    if "content" not in turn and not calls:
        raise InputError('has a message with neither "content" nor "tool_calls".')
    if not isinstance(calls, list) or not all(
        isinstance(call, dict) and isinstance(call.get("function") or call, dict) for call in calls
    ):
        raise InputError('has "tool_calls" that are not a list of objects.')
    if isinstance(content, list):
        content = _parts(content)
    elif isinstance(content, str):
        content = unix_lines(content)
    elif content is not None:  # such as what a tool returned
        content = json.dumps(content, ensure_ascii=False, default=str)
    return _stated(turn | {"tool_calls": calls or None}) | {"content": content}


def _turns(value: Any, role: str) -> list[Any]:
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _content(fields: dict[str, Any]) -> str | list[Any] | None:
    """A text or the turns of a conversation, by the first layout that the fields have."""
    if isinstance(fields.get("text"), str):
        return fields["text"]
    answer = next((fields[key] for key in _ANSWERS if key in fields), None)
    asks = answer is not None and (isinstance(fields.get("instruction"), str) or "prompt" in fields)
    for key in _CONVERSATIONS:
        if isinstance(turns := fields.get(key) if asks else _parsed(fields, key), list):
            return turns
    if not asks:
        return None
    question = fields.get("prompt")
    if isinstance(fields.get("instruction"), str):
        asked = (fields.get(key) for key in _QUESTIONS)
        question = "\n\n".join(str(text) for text in asked if text not in (None, ""))
    return [*_turns(question, "user"), *_turns(answer, "assistant")]


def _without_template(message: Message) -> str:
    calls = (json.dumps(call, ensure_ascii=False, default=str) for call in functions_of(message))
    return f"{message['role']}: " + "".join([*texts_of(message), *calls])


def _conversation(turns: list[Any], fields: dict[str, Any], tokenizer: TokenizerWrapper) -> str:
    messages = list(map(_message, turns))
    if not messages:
        return ""
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": fields["system"]}))
    if not tokenizer.has_chat_template:
        return "\n".join(map(_without_template, messages))
    tools = _parsed(fields, "tools") or None
    try:
        rendered = render(messages, tokenizer, tools=tools)
    except InputError as error:
        raise InputError(f"does not fit the model's chat template: {error}") from None
    if rendered.left_out:
        raise InputError(
            f"does not fit the model's chat template, which leaves out {rendered.left_out[0]}. "
            'Remove that, or give the whole record as a "text".'
        )
    return rendered.text


def document(record: Any, tokenizer: TokenizerWrapper) -> str:
    """The message of an InputError goes on from the record's place in its file."""
    if isinstance(record, str | list):
        record = {"text" if isinstance(record, str) else "messages": record}
    fields = _stated(record) if isinstance(record, dict) else {}
    # A table of several layouts has empty cells for those that a row does not use.
    filled = {key: value for key, value in fields.items() if value != ""}
    if (content := _content(filled) or _content(fields)) is None:
        raise InputError(
            'needs a "text" string, a "messages" or "conversations" list, "prompt" and '
            '"completion", or "instruction" and "output".'
        )
    try:
        text = (
            unix_lines(content)
            if isinstance(content, str)
            else _conversation(content, fields, tokenizer)
        )
    except RecursionError:
        raise InputError("is nested too deeply.") from None
    return text
