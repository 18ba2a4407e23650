"""Turns one record of a data set into a document, whichever common layout it has."""

import json
import re
import warnings
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ..errors import InputError
from .chat import Message, functions_of, render, texts_of

_CONVERSATIONS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "output", "response")
# ShareGPT's names for the speakers.
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def _stated(fields: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives each record every key that any record has, as null."""
    return {key: value for key, value in fields.items() if value is not None}


def _parts(content: list[Any]) -> list[dict[str, Any]]:
    parts = []
    for part in content:
        part = {"text": part} if isinstance(part, str) else part
        if isinstance(part, dict) and (part.get("type") or "text") not in _TEXT_PARTS:
            warnings.warn("Parts of messages that are not text are left out.", stacklevel=1)
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            parts.append(_stated(part) | {"type": "text", "text": unix_lines(part["text"])})
        else:
            raise InputError('has a part of a message without a "text" string.')
    return parts


def _message(turn: Any) -> Message:
    if is_turn(turn) and "role" not in turn:
        turn = {"role": turn["from"], "content": turn["value"]}
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        raise InputError('has a message without a "role", or without "from" and "value".')
    speaker = turn["role"].strip().lower()
    turn = turn | {"role": _ROLES.get(speaker, speaker)}
    content, calls = turn.get("content"), turn.get("tool_calls") or []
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


def _conversation(fields: dict[str, Any]) -> list[Any]:
    for key in _CONVERSATIONS:
        if isinstance(fields.get(key), list):
            return fields[key]
    answer = next((fields[key] for key in _ANSWERS if key in fields), None)
    if answer is not None and isinstance(fields.get("instruction"), str):  # Alpaca, or Dolly
        asked = (fields.get(key) for key in ("instruction", "input", "context"))
        question = "\n\n".join(str(text) for text in asked if text not in (None, ""))
        return [*_turns(question, "user"), *_turns(answer, "assistant")]
    if answer is not None and "prompt" in fields:
        return [*_turns(fields["prompt"], "user"), *_turns(answer, "assistant")]
    raise InputError(
        'needs a "text" string, a "messages" or "conversations" list, "prompt" and "completion", '
        'or "instruction" and "output".'
    )


def _tools(fields: dict[str, Any]) -> Any:
    tools = fields.get("tools") or None
    try:
        return (json.loads(tools) or None) if isinstance(tools, str) else tools
    except ValueError:
        raise InputError('has "tools" that are not JSON.') from None


def _without_template(message: Message) -> str:
    calls = (json.dumps(call, ensure_ascii=False, default=str) for call in functions_of(message))
    return f"{message['role']}: " + "".join([*texts_of(message), *calls])


def _warn_of_losses(messages: list[Message], text: str) -> None:
    """Many templates skip a role that they do not know. Some cut an answer's start on purpose."""
    for message in messages:
        last_words = re.findall(r"\w+", " ".join(texts_of(message))[-40:])[-1:]
        if any(word not in text for word in last_words):
            role = message["role"]
            warnings.warn(f"The chat template leaves out messages from {role!r}.", stacklevel=1)
        if any(str(call.get("name", "")) not in text for call in functions_of(message)):
            warnings.warn("The chat template leaves out tool calls.", stacklevel=1)


def document(record: Any, tokenizer: TokenizerWrapper) -> str:
    """The message of an InputError goes on from the record's place in its file."""
    if isinstance(record, str | list):
        record = {"text" if isinstance(record, str) else "messages": record}
    fields = _stated(record) if isinstance(record, dict) else {}
    if isinstance(fields.get("text"), str):
        return unix_lines(fields["text"])
    messages = list(map(_message, _conversation(fields)))
    if not messages:
        return ""
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": fields["system"]}))
    if not tokenizer.has_chat_template:
        return "\n".join(map(_without_template, messages))
    tools = _tools(fields)
    try:
        text = render(messages, tokenizer, tools=tools).text
    except InputError as error:
        raise InputError(f"does not fit the model's chat template: {error}") from None
    _warn_of_losses(messages, text)
    return text
