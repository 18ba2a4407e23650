"""Opens the tokenizer that was written, and compares what it does with the source's."""

from pathlib import Path
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from ...checkpoint.loading import Checkpoint
from ...errors import InputError, first_line
from ..source.opening import Source

# Tokenizers differ most in how they cut spaces, digits, capitals, accents and other scripts.
_SAMPLE = (
    " It's  1234567.5 km;\r\n\n\tHTTPServer.get_all(x) / 'WE'LL' café e\u0301 ﬁ 日本語 привет 🙂  "
)
_TURNS = [
    {"role": "user", "content": "Where is it?"},
    {"role": "assistant", "content": "Over there."},
    {"role": "user", "content": "Thanks."},
]
_CONVERSATIONS = _TURNS, [{"role": "system", "content": "Be brief."}, *_TURNS]


def _chat(tokenizer: TokenizerWrapper, messages: list[dict[str, str]]) -> list[int] | None:
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    except Exception:  # a template may raise anything. Then the other one must too
        return None


def _behaviour(tokenizer: TokenizerWrapper) -> dict[str, Any]:
    tokens = tokenizer.encode(
        _SAMPLE + _SAMPLE.strip().join(sorted(tokenizer.all_special_tokens)[:8])
    )
    return {
        "vocabulary": tokenizer.get_vocab(),
        "special tokens": (tokenizer.bos_token_id, tokenizer.eos_token_id),
        "stop tokens": tokenizer.eos_token_ids,
        "tokens for a text": tokens,
        "text for those tokens": tokenizer.decode(tokens),
        "chat templates": tokenizer.chat_template,  # a dictionary, if some have names
        "tokens for a conversation": [_chat(tokenizer, each) for each in _CONVERSATIONS],
        "format of tool calls": tokenizer.tool_call_start,
    }


def _differences(source: TokenizerWrapper, written: TokenizerWrapper) -> list[str]:
    wanted, found = _behaviour(source), _behaviour(written)
    differing = [name for name in wanted if found[name] != wanted[name]]
    later = _behaviour(source) if differing else wanted  # a template may print the time
    return [name for name in differing if found[name] != later[name]]


def check_tokenizer(folder: Path, source: Source) -> None:
    checkpoint = Checkpoint.open(folder, trust_remote_code=source.checkpoint.trust_remote_code)
    cure = (
        "Nothing is published. Save the source's tokenizer again with transformers' "
        "save_pretrained, which writes it in the usual files."
    )
    try:
        written = checkpoint.tokenizer()
    except InputError as error:
        raise InputError(f"The written tokenizer is broken. ({first_line(error)}) {cure}") from None
    if differing := _differences(source.tokenizer, written):
        raise InputError(
            f"The written tokenizer differs from the source's in: {', '.join(differing)}. {cure}"
        )
