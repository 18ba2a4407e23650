"""The flags of `generate`, `chat` and `serve`, and what each calls and prints."""

import contextlib
import json
import os
import sys
from argparse import ArgumentParser as Parser
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..cache.installing import cache_bits
from ..checkpoint.files import display_name
from ..checkpoint.loading import Checkpoint
from ..engine.generation import Completion, Generator, Messages
from ..engine.images import complete_with_images
from ..engine.prompts import check_template_args
from ..engine.sampling import Sampling
from ..errors import InputError, some
from ..validation import in_bytes
from . import console

_KEY_VARIABLE = "MLX_HADAMARD_API_KEY"
_NOT_WITH_IMAGES = (
    *("adapter_path", "draft_model", "ignore_chat_template"),
    *("kv_bits", "key_bits", "value_bits"),
)


def _running(parser: Parser, max_tokens: int) -> None:
    add, usual = parser.add_argument, Sampling()
    add("-m", "--max-tokens", type=int, default=max_tokens, metavar="N",
        help=f"-1 for no limit but the context (default: {max_tokens})")  # fmt: skip
    add("--temp", type=float, default=usual.temp, help="default: 0, the likeliest token")
    add("--top-p", type=float, default=usual.top_p, help="default: 1")
    add("--top-k", type=int, default=usual.top_k, metavar="N", help="default: 0, every token")
    add("--min-p", type=float, default=usual.min_p, help="default: 0")
    add("--adapter-path", metavar="DIR", help="an adapter that mlx_lm.lora trained on this model")
    add("--draft-model", metavar="MODEL", help="a small model that guesses tokens ahead")
    add("--num-draft-tokens", type=int, default=usual.num_draft_tokens, metavar="N",
        help=f"how many it guesses at a time (default: {usual.num_draft_tokens})")  # fmt: skip
    add("--chat-template-args", "--chat-template-config", type=json.loads, default={},
        metavar="JSON", help="""such as '{"enable_thinking": false}'""")  # fmt: skip


def _chat(parser: Parser) -> None:
    _running(parser, Sampling().max_tokens)
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument("--system-prompt", metavar="TEXT")


def _generate(parser: Parser) -> None:
    parser.add_argument("-p", "--prompt", required=True, metavar="TEXT", help="- reads stdin")
    parser.add_argument("--image", action="append", type=Path, metavar="FILE",
        help="show this to a vision model, through mlx-vlm; repeatable")  # fmt: skip
    _chat(parser)
    parser.add_argument(
        "--ignore-chat-template", action="store_true", help="continue the bare text"
    )


def _size(text: str) -> int:
    try:
        return in_bytes(text, "it", least=0)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None


def _serve(parser: Parser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    add("--port", type=int, default=8080, help="0 picks a free one (default: 8080)")
    add("--api-key", default=os.environ.get(_KEY_VARIABLE), metavar="KEY",
        help=f"what clients must send (default: ${_KEY_VARIABLE}, or none)")  # fmt: skip
    add("--allowed-origins", default="", metavar="URL,...", help="web pages that may use it")
    add("--decode-concurrency", type=int, default=32, metavar="N",
        help="answers that are made at once (default: 32)")  # fmt: skip
    add("--prompt-cache-bytes", type=_size, metavar="SIZE",
        help="such as 4GB (default: a third of the memory that the model leaves)")  # fmt: skip
    _running(parser, -1)


def _sampling(args: Namespace) -> Sampling:
    return Sampling(
        max_tokens=args.max_tokens,
        temp=args.temp,
        top_p=args.top_p,
        seed=getattr(args, "seed", None),
        top_k=args.top_k,
        min_p=args.min_p,
        num_draft_tokens=args.num_draft_tokens,
    )


def _generator(args: Namespace) -> Generator:
    sampling = _sampling(args)
    template_args = check_template_args(args.chat_template_args, "--chat-template-args")
    bits = cache_bits(args.kv_bits, args.key_bits, args.value_bits)
    opened = partial(Checkpoint.open, trust_remote_code=args.trust_remote_code)
    return Generator.open(
        opened(args.model, cache_bits=bits, gelu=args.gelu),
        sampling,
        adapter_path=args.adapter_path,
        draft=None if args.draft_model is None else opened(args.draft_model),
        template_args=template_args,
    )


def _opening(args: Namespace) -> Messages:
    return [] if args.system_prompt is None else [{"role": "system", "content": args.system_prompt}]


def _about_images(args: Namespace, messages: Messages, show: Callable[[str], object]) -> Completion:
    given = {name: getattr(args, name) for name in _NOT_WITH_IMAGES} | {"gelu": args.gelu != "mlx"}
    if flags := [f"--{name.replace('_', '-')}" for name, value in given.items() if value]:
        raise InputError(f"--image runs the model in mlx-vlm, so it cannot take {some(flags)}.")
    sampling = _sampling(args)
    template_args = check_template_args(args.chat_template_args, "--chat-template-args")
    checkpoint = Checkpoint.open(args.model, trust_remote_code=args.trust_remote_code)
    return complete_with_images(
        checkpoint, messages, args.image, sampling, template_args=template_args, show=show
    )


def generate(args: Namespace) -> None:
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    messages = [*_opening(args), {"role": "user", "content": text}]
    show: Callable[[str], object] = len if args.json else console.stream
    if args.image:
        result = _about_images(args, messages, show)
    else:
        generator = _generator(args)
        templated = generator.has_template and not args.ignore_chat_template
        result = generator.complete(generator.encode(messages, templated), show, templated)
    if args.json:
        return console.print_json(result)
    console.stream("\n")
    drafted = result.tokens_from_draft
    return console.note(
        f"Read {result.prompt_tokens} tokens at {result.prompt_tokens_per_second:.1f}/s, "
        f"wrote {result.tokens} at {result.tokens_per_second:.1f}/s."
        + ("" if drafted is None else f" The draft guessed {drafted} of them."),
        "dim",
    )


def chat(args: Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing)
    generator, history = _generator(args), _opening(args)
    console.note("Type /reset to start again, and /quit or Ctrl-D to leave.", "dim")
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line == "/quit":
            return
        if line == "/reset":
            history = _opening(args)
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                prompt = generator.encode(asked)
                answer = generator.complete(prompt, console.stream, generator.has_template)
                history = [*asked, {"role": "assistant", "content": answer.text}]
            except InputError as error:
                console.note(f"error: {error} Type /reset to start again.", "red")
            except KeyboardInterrupt:
                console.note("\nStopped. That turn is forgotten.", "dim")
            console.stream("\n")


def serve(args: Namespace) -> None:
    from ..server import access, listening

    origins = [origin.strip() for origin in args.allowed_origins.split(",") if origin.strip()]
    settings = listening.Settings(
        name=display_name(args.model),
        host=args.host,
        port=args.port,
        access=access.Access(args.api_key, origins),
        concurrency=args.decode_concurrency,
        cache_bytes=args.prompt_cache_bytes,
    )
    listening.serve(
        partial(_generator, args),
        settings,
        lambda url: console.stream(f"Serving {args.model} at {url}\n"),
    )


COMMANDS: dict[str, tuple[Callable[[Parser], None], Callable[..., Any], str]] = {
    "generate": (_generate, generate, "complete a prompt"),
    "chat": (_chat, chat, "talk with a model"),
    "serve": (_serve, serve, "run an OpenAI-compatible server"),
}
