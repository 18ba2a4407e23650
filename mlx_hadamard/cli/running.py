"""The flags of `generate`, `chat` and `serve`, and what each calls and prints."""

import contextlib
import sys
from argparse import ArgumentParser as Parser
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ..checkpoint.loading import Checkpoint
from ..errors import InputError
from ..kvcache.installing import cache_bits
from ..run.generation import Generator, Messages, Sampling
from . import console


def _sampling(parser: Parser) -> None:
    add, usual = parser.add_argument, Sampling()
    add("-m", "--max-tokens", type=int, default=usual.max_tokens, metavar="N",
        help=f"-1 for no limit (default: {usual.max_tokens})")  # fmt: skip
    add("--temp", type=float, default=usual.temp, help="default: 0, the likeliest token")
    add("--top-p", type=float, default=usual.top_p, help="default: 1")


def _chat(parser: Parser) -> None:
    _sampling(parser)
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument("--system-prompt", metavar="TEXT")


def _generate(parser: Parser) -> None:
    parser.add_argument("-p", "--prompt", required=True, metavar="TEXT", help="- reads stdin")
    _chat(parser)
    parser.add_argument(
        "--ignore-chat-template", action="store_true", help="continue the bare text"
    )


def _serve(parser: Parser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine only")
    add("--port", type=int, default=8080, help="0 picks a free one (default: 8080)")
    add("--allowed-origins", default="", metavar="URL,...", help="web pages that may read answers")
    _sampling(parser)


def _checkpoint(args: Namespace) -> Checkpoint:
    bits = cache_bits(args.kv_bits, args.key_bits, args.value_bits)
    return Checkpoint.open(
        args.model, cache_bits=bits, trust_remote_code=args.trust_remote_code, gelu=args.gelu
    )


def _generator(args: Namespace) -> Generator:
    sampling = Sampling(args.max_tokens, args.temp, args.top_p, args.seed)
    return Generator.open(_checkpoint(args), sampling)


def _opening(args: Namespace) -> Messages:
    return [] if args.system_prompt is None else [{"role": "system", "content": args.system_prompt}]


def generate(args: Namespace) -> None:
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    generator, messages = _generator(args), [*_opening(args), {"role": "user", "content": text}]
    prompt = generator.encode(messages, template=not args.ignore_chat_template)
    if args.json:
        return console.print_json(generator.complete(prompt))
    result = generator.complete(prompt, console.stream)
    console.stream("\n")
    return console.note(
        f"Read {result.prompt_tokens} tokens at {result.prompt_tokens_per_second:.1f}/s, "
        f"wrote {result.tokens} at {result.tokens_per_second:.1f}/s.",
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
                answer = generator.complete(generator.encode(asked), console.stream)
                history = [*asked, {"role": "assistant", "content": answer.text}]
            except InputError as error:
                console.note(f"error: {error} Type /reset to start again.", "red")
            except KeyboardInterrupt:
                console.note("\nStopped. That turn is forgotten.", "dim")
            console.stream("\n")


def serve(args: Namespace) -> None:
    from ..run import server

    server.serve(
        _checkpoint(args),
        args.model,
        (args.host, args.port),
        Sampling(args.max_tokens, args.temp, args.top_p),
        [origin.strip() for origin in args.allowed_origins.split(",") if origin.strip()],
        lambda url: console.stream(f"Serving {args.model} at {url}\n"),
    )


COMMANDS: dict[str, tuple[Callable[[Parser], None], Callable[..., Any], str]] = {
    "generate": (_generate, generate, "complete a prompt"),
    "chat": (_chat, chat, "talk with a model"),
    "serve": (_serve, serve, "run an OpenAI-compatible server"),
}
