import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step

import mlx_hadamard
from support.models import TEXT, edited

openai = pytest.importorskip("openai")
MESSAGES = [{"role": "user", "content": "hi there"}]


@contextmanager
def serving(folder, *flags):
    command = [sys.executable, "-m", "mlx_hadamard", "serve", folder, "--port", "0", *flags]
    root = Path(mlx_hadamard.__file__).parents[1]
    # A job in a shell's background ignores Ctrl-C, and so would its children.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipe = dict(stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(command, cwd=root, preexec_fn=heed, **pipe) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(base_url=url, api_key="none", http_client=direct, timeout=60)
            server.send_signal(signal.SIGINT)
            assert server.wait(30) == 130
        finally:
            server.kill()


@pytest.fixture(scope="module")
def served(source, converted):
    with serving(folder := converted(source("qwen2"))) as client:
        yield folder, client


def ask(client, model="any", **settings):
    return client.chat.completions.create(model=model, messages=MESSAGES, max_tokens=9, **settings)


def test_whole_streamed_and_concurrent_answers_are_those_of_generate(served, cli):
    folder, client = served
    wanted = json.loads(cli("generate", folder, "-p", "hi there", "-m", 9, "--json")[1])["text"]
    answer = ask(client)
    assert answer.choices[0].message.content == wanted and answer.usage.completion_tokens == 9
    chunks = [chunk.choices[0].delta.content or "" for chunk in ask(client, stream=True)]
    assert len(chunks) > 1 and "".join(chunks) == wanted
    with ThreadPoolExecutor(3) as pool:
        answers = pool.map(lambda _: ask(client).choices[0].message.content, range(3))
    assert list(answers) == [wanted] * 3


def test_a_client_sees_one_model_and_cannot_load_another(served, source):
    folder, client = served
    assert [model.id for model in client.models.list()] == [str(folder)]
    assert ask(client, str(source("gpt2"))).choices == ask(client).choices


def test_a_packed_cache_is_served_and_reused(source):
    messages = [{"role": "user", "content": TEXT[:150]}]

    def top_logprob(**settings):
        model, tokenizer = mlx_hadamard.load(source(), **settings)
        prompt = mx.array(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
        return next(generate_step(prompt, model))[1].max().item()

    with serving(source(), "--kv-bits", "2") as client:
        request = dict(model="any", messages=messages, max_tokens=9, logprobs=True)
        first, second = (client.chat.completions.create(**request) for _ in range(2))
    found = first.choices[0].logprobs.content[0].logprob
    assert abs(found - top_logprob(kv_bits=2)) < 0.1 * abs(found - top_logprob())
    assert second.usage.prompt_tokens_details.cached_tokens > 100


def test_a_busy_port_is_a_clear_error(cli, source):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        status, _, errors = cli("serve", source(), "--port", busy.getsockname()[1])
    assert status == 1 and "--port" in errors


def test_a_broken_model_is_an_error_before_serving(cli, source, tmp_path):
    folder = edited(source(), tmp_path / "in", lambda weights: weights.pop("model.norm.weight"))
    status, output, errors = cli("serve", folder, "--port", 0)
    assert (status, output) == (1, "") and "model.norm.weight" in errors
