"""mlx-lm's OpenAI-compatible server, holding one model that this package loads."""

import json
import socket
import threading
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from http.server import ThreadingHTTPServer
from typing import Any

from mlx_lm import server
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache

from ..checkpoint.loading import Checkpoint
from ..errors import InputError
from .generation import Sampling

_MLX_LM_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("adapter_path", "draft_model", "prompt_cache_bytes", "kv_bits")),
    **dict.fromkeys(("pipeline", "trust_remote_code", "use_default_chat_template"), False),
    "chat_template": "",
    "chat_template_args": {},
    "top_k": 0,
    "min_p": 0.0,
    "num_draft_tokens": 3,
    "decode_concurrency": 32,
    "prompt_concurrency": 8,
    "prefill_step_size": 2048,
    "prompt_cache_size": 10,
    "kv_group_size": 64,
    "quantized_kv_start": 5000,
}


def _settings(name: str, sampling: Sampling, origins: list[str]) -> Namespace:
    """What mlx-lm's own command line would give its server."""
    return Namespace(
        model=name,
        max_tokens=sampling.max_tokens,
        temp=sampling.temp,
        top_p=sampling.top_p,
        allowed_origins=origins,
        **_MLX_LM_DEFAULTS,
    )


class _OneModel(server.ModelProvider):
    """Answers with the same model whatever a request names, so no client can load another."""

    def __init__(self, checkpoint: Checkpoint, settings: Namespace) -> None:
        super().__init__(settings)
        self.tokenizer, self.model = checkpoint.tokenizer(), checkpoint.model()
        self.model_key = settings.model, None, None
        self.is_batchable = all(hasattr(layer, "merge") for layer in make_prompt_cache(self.model))

    def load(self, *_: object) -> tuple[Any, Any]:
        return self.model, self.tokenizer


class _Responses(server.ResponseGenerator):
    """Generates on the main thread. MLX's streams belong to the thread that loaded the model, and
    another thread that has used MLX can abort the process as it exits."""

    def _run_generate(self) -> None:
        """The thread that mlx-lm starts has nothing to do."""

    def generation_available(self) -> bool:
        return True


class _Handler(server.APIHandler):
    def handle_models_request(self) -> None:
        name = self.response_generator.cli_args.model
        model = {"id": name, "object": "model", "created": self.created, "owned_by": "local"}
        self._set_completion_headers(200)
        self.end_headers()
        self.wfile.write(json.dumps({"object": "list", "data": [model]}).encode())


def _listen(host: str, port: int) -> ThreadingHTTPServer:
    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        return Server((host, port), _Handler)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None


def serve(
    checkpoint: Checkpoint,
    name: str,
    address: tuple[str, int],
    sampling: Sampling,
    origins: list[str],
    ready: Callable[[str], object],
) -> None:
    """Serve until interrupted. `ready` gets the base URL once the model has loaded."""
    host = address[0]
    with _listen(*address) as http:
        provider = _OneModel(checkpoint, _settings(name, sampling, origins))
        cache = LRUPromptCache(provider.cli_args.prompt_cache_size)
        responses = _Responses(provider, cache)
        http.RequestHandlerClass = partial(_Handler, responses)
        threading.Thread(target=http.serve_forever, daemon=True).start()
        try:
            ready(f"http://{f'[{host}]' if ':' in host else host}:{http.server_port}/v1")
            responses._generate()
        finally:
            http.shutdown()
