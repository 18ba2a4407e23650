"""mlx-lm's OpenAI-compatible server, holding one model that this package loads."""

import json
import socket
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from http.server import ThreadingHTTPServer
from typing import Any

from mlx_lm import server
from mlx_lm.models.cache import LRUPromptCache, make_prompt_cache

from ..errors import InputError
from ..models.loading import Checkpoint
from .generation import Sampling


def _settings(name: str, sampling: Sampling, origins: list[str]) -> Namespace:
    """What mlx-lm's own command line would give its server."""
    return Namespace(
        **{"model": name, "adapter_path": None, "draft_model": None, "num_draft_tokens": 3},
        **{"pipeline": False, "trust_remote_code": False, "allowed_origins": origins},
        **{"chat_template": "", "chat_template_args": {}, "use_default_chat_template": False},
        **{"max_tokens": sampling.max_tokens, "temp": sampling.temp, "top_p": sampling.top_p},
        **{"top_k": 0, "min_p": 0.0, "decode_concurrency": 32, "prompt_concurrency": 8},
        **{"prefill_step_size": 2048, "prompt_cache_size": 10, "prompt_cache_bytes": None},
        **{"kv_bits": None, "kv_group_size": 64, "quantized_kv_start": 0},
    )


class _OneModel(server.ModelProvider):
    """Answers with the same model whatever a request names, so no client can load another."""

    def __init__(self, checkpoint: Checkpoint, settings: Namespace) -> None:
        super().__init__(settings)
        self._checkpoint = checkpoint
        self.loaded: Future[None] = Future()

    def load_default(self) -> None:
        # MLX's streams belong to a thread, so the thread that generates must also load.
        try:
            self.tokenizer, self.model = self._checkpoint.tokenizer(), self._checkpoint.model()
        except Exception as error:
            self.loaded.set_exception(error)
            return
        self.model_key = self.cli_args.model, None, None
        self.is_batchable = all(hasattr(layer, "merge") for layer in make_prompt_cache(self.model))
        self.loaded.set_result(None)

    def load(self, *_: object) -> tuple[Any, Any]:
        return self.model, self.tokenizer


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
        responses = server.ResponseGenerator(provider, cache)
        try:
            provider.loaded.result()
            http.RequestHandlerClass = partial(_Handler, responses)
            ready(f"http://{f'[{host}]' if ':' in host else host}:{http.server_port}/v1")
            http.serve_forever()
        finally:
            responses.stop_and_join()
